"""Train FET-LM with Accelerate, evaluate it on held-out texts, save it and push it to the Hub.

    accelerate launch examples/train_fetlm.py
    accelerate launch examples/train_fetlm.py reviews.csv --out run --learning-rate 2e-3 --report-to tensorboard

Without DATA, it trains on recent State of the Union messages. docs/training.md describes the settings and the metrics.
"""

import argparse
import json
import logging
import pkgutil
import sys
from pathlib import Path

import evaluate
import torch
from accelerate import Accelerator
from sklearn.model_selection import train_test_split
from transformers.utils.logging import disable_progress_bar

from topicvae import (
    Checkpoint,
    InputError,
    TopicGenerator,
    TopicVaeError,
    format_topics,
    load_recent_demo_texts,
    metric_path,
    parse_settings,
    prepare_repo,
    read_table,
)

logger = logging.getLogger("train_fetlm")

SETTING_OPTIONS = ("max_steps", "learning_rate", "batch_size", "eval_steps", "logging_steps")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    group = parser.add_argument_group("data")
    group.add_argument("data", nargs="?", metavar="DATA", help="a file, a directory of text files, or a Hub dataset")
    group.add_argument("--text-column", metavar="NAME", help="the column of texts")
    group.add_argument("--config", metavar="NAME", help="the configuration of a Hub dataset")
    group.add_argument("--split", metavar="NAME", help="the split of DATA on the Hub")
    group.add_argument("--validation-data", metavar="DATA", help="the texts that select the best checkpoint")
    group.add_argument("--validation-split", metavar="NAME", help="the split of --validation-data on the Hub")
    group.add_argument("--test-data", metavar="DATA", help="the texts of the final scores")
    group.add_argument("--test-split", metavar="NAME", help="the split of --test-data on the Hub")
    group.add_argument(
        "--held-out-fraction",
        type=float,
        default=0.05,
        metavar="X",
        help="the fraction of DATA that replaces a missing --validation-data or --test-data (default: %(default)s)",
    )

    group = parser.add_argument_group("model")
    group.add_argument("--num-topics", type=int, default=TopicGenerator().num_topics, metavar="N", help="or 0 for none")
    group.add_argument("--decoder", metavar="MODEL", help="a pretrained causal language model to adapt")
    group.add_argument("--preset", default="default", help="default, or paper")

    group = parser.add_argument_group("training", "An omitted setting has the value of the preset.")
    group.add_argument("--max-steps", type=int, metavar="N", help="the maximum number of optimizer steps")
    group.add_argument("--learning-rate", type=float, metavar="X", help="the peak learning rate")
    group.add_argument("--batch-size", type=int, metavar="N", help="the rows of a step, over all processes")
    group.add_argument("--gradient-accumulation-steps", type=int, default=1, metavar="N", help="micro-batches per step")
    group.add_argument("--mixed-precision", metavar="{no,bf16}", help="overrides that of `accelerate launch`")
    group.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="any setting; repeatable")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the splits and the training")

    group = parser.add_argument_group("monitoring and checkpoints")
    group.add_argument("--eval-steps", type=int, metavar="N", help="the steps between evaluations")
    group.add_argument("--logging-steps", type=int, metavar="N", help="the steps between logs")
    group.add_argument("--report-to", action="append", metavar="TRACKER", help="such as tensorboard or trackio")
    group.add_argument("--callback", action="append", default=[], metavar="MODULE:CLASS", help="a TrainingCallback")
    group.add_argument("--checkpoint-seconds", type=float, default=Checkpoint.seconds, metavar="N", help="the interval")
    group.add_argument("--resume", action="store_true", help="resume from the checkpoint in --out, if any")

    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, default=Path("runs/fetlm"), metavar="DIR", help="default: %(default)s")
    group.add_argument("--overwrite", action="store_true", help="replace --out even if it has an edited model")
    group.add_argument("--push-to-hub", metavar="REPO", help="also upload the model as org/name")
    visibility = group.add_mutually_exclusive_group()
    visibility.add_argument("--public", dest="private", action="store_false", default=None, help="create it as public")
    visibility.add_argument("--private", action="store_true", default=None, help="refuse an existing public one")

    args = parser.parse_args()
    if not 0 < args.held_out_fraction < 0.5:
        parser.error(f"--held-out-fraction must be in (0, 0.5), got {args.held_out_fraction}")
    return args


def load_splits(args: argparse.Namespace) -> dict[str, list[str]]:
    """Return the train, validation and test texts. A text that is held out from DATA leaves no copy in it."""
    texts = (
        read_table(args.data, args.config, args.split).texts(args.text_column)
        if args.data
        else load_recent_demo_texts()
    )
    splits = {}
    for name in ("test", "validation"):
        source, split = getattr(args, f"{name}_data"), getattr(args, f"{name}_split")
        if source:
            hub_options = {} if Path(source).expanduser().exists() else {"config": args.config, "split": split or name}
            splits[name] = read_table(source, **hub_options).texts(args.text_column)
            continue
        distinct_texts = [text for text in dict.fromkeys(texts) if text.strip()]
        if len(distinct_texts) < 10:
            raise InputError(f"DATA has too few distinct texts for a {name} split.", f"Add --{name}-data.")
        held_out_count = max(2, round(args.held_out_fraction * len(distinct_texts)))
        _, splits[name] = train_test_split(distinct_texts, test_size=held_out_count, random_state=args.seed % 2**32)
        held_out_texts = set(splits[name])
        texts = [text for text in texts if text not in held_out_texts]
    return {"train": texts} | splits


def main() -> None:
    """Train in every process. Only the main process saves, evaluates and pushes the model."""
    args = parse_arguments()

    # `fit` applies this Accelerator's processes, mixed precision and gradient accumulation. Without `cpu`, the
    # processes of `torchrun` on a machine that has no GPU would not be synchronized.
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision=args.mixed_precision,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for name in ("topicvae", logger.name):
        logging.getLogger(name).setLevel(logging.INFO if accelerator.is_main_process else logging.ERROR)
    disable_progress_bar()  # transformers would show one for each file that it writes

    # Check the outputs before training.
    TopicGenerator.validate_output_directory(args.out, overwrite=args.overwrite)
    checkpoint = Checkpoint(args.out, seconds=args.checkpoint_seconds)
    if checkpoint.path.exists() and not args.resume:
        raise InputError(f"{args.out} contains an interrupted run.", f"Add --resume, or delete {checkpoint.path}.")
    if args.push_to_hub and accelerator.is_main_process:
        prepare_repo(args.push_to_hub, private=args.private, model_type="fetlm")

    # Load the data.
    splits = load_splits(args)
    logger.info("Texts: %s", ", ".join(f"{name} {len(texts):,}" for name, texts in splits.items()))

    # Train. `fit` resumes from the checkpoint, and ends with the weights that have the lowest validation loss.
    settings = parse_settings(args.set)
    settings |= {name: getattr(args, name) for name in SETTING_OPTIONS if getattr(args, name) is not None}
    generator = TopicGenerator(
        args.num_topics, preset=args.preset, decoder=args.decoder, seed=args.seed, settings=settings
    )
    generator.fit(
        splits["train"],
        validation_texts=splits["validation"],
        checkpoint=checkpoint,
        callbacks=[pkgutil.resolve_name(name)() for name in args.callback],
        report_to=args.report_to,
    )

    if accelerator.is_main_process:
        # Save first, so that a failure below does not lose the model.
        generator.save_pretrained(args.out, overwrite=args.overwrite)
        checkpoint.remove()
        print(format_topics(generator, samples=1))

        # Evaluate on the test texts, which have affected neither the weights nor the choice of checkpoint.
        scores = generator.perplexity(splits["test"], samples=5, seed=args.seed)
        results = {"test_perplexity": scores["importance_weighted"]}
        results |= {f"test_{name}": scores[name] for name in ("kl_topic", "kl_sequence")}
        generated_texts = generator.generate(500, seed=args.seed, keep_copies=True)
        scores = evaluate.load(metric_path("bleu_f1")).compute(predictions=generated_texts, references=splits["test"])
        results |= {name: scores[name] for name in ("test_bleu_2", "self_bleu_2", "bleu_f1_2")}
        logger.info("Results: %s", " ".join(f"{name}={value:.4g}" for name, value in results.items()))
        (args.out.expanduser() / "all_results.json").write_text(json.dumps(results, indent=2) + "\n")

        if args.push_to_hub:
            logger.info("Pushed: %s", generator.push_to_hub(args.push_to_hub, private=args.private))
    accelerator.end_training()


if __name__ == "__main__":
    try:
        main()
    except TopicVaeError as error:
        sys.exit(error.format_message(lambda name: "--" + name.replace("_", "-")))
