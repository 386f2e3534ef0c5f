"""Train dc-ETM, print its topics, save it and score it.

accelerate launch examples/train_dcetm.py [DATA] [--out DIR] [--push-to-hub REPO]

Without DATA, it trains on the State of the Union messages.
"""

import argparse
import sys
from pathlib import Path

import evaluate

from topicvae import (
    TopicModel,
    TopicVaeError,
    format_tree,
    is_main_process,
    load_demo_texts,
    metric_path,
    prepare_repo,
    read_table,
)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", metavar="DATA", help="a file, a directory of text files, or a Hub dataset")
    parser.add_argument("--out", type=Path, default=Path("runs/dcetm"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace --out even if it has an edited model")
    parser.add_argument("--text-column", metavar="NAME", help="the column of texts")
    parser.add_argument("--config", metavar="NAME", help="the configuration of a Hub dataset")
    parser.add_argument("--split", metavar="NAME", help="the split of a Hub dataset")
    parser.add_argument("--push-to-hub", metavar="REPO", help="also upload the model as org/name")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument("--public", dest="private", action="store_false", default=None, help="create it as public")
    visibility.add_argument("--private", action="store_true", default=None, help="refuse an existing public one")
    parser.add_argument("--preset", default="default", help="default, or paper")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    """Train in every process. Only the main process saves, uploads and scores the model."""
    args = parse_arguments()
    TopicModel.validate_output_directory(args.out, overwrite=args.overwrite)
    table = read_table(args.data, args.config, args.split) if args.data else None
    texts = table.texts(args.text_column) if table else load_demo_texts()
    if args.push_to_hub and is_main_process():
        prepare_repo(args.push_to_hub, private=args.private, model_type="dcetm")
    model = TopicModel(preset=args.preset, seed=args.seed).fit(texts)  # on the device that Accelerate was launched with
    if is_main_process():
        model.save_pretrained(args.out, overwrite=args.overwrite)
        print(format_tree(model, depth=2))
        print(f"Saved to {args.out}")
        if args.push_to_hub:
            print("Pushed:", model.push_to_hub(args.push_to_hub, private=args.private))
        metrics = evaluate.combine([metric_path("npmi"), metric_path("topic_diversity")])
        scores = metrics.compute(predictions=model.topics(layer=0, top_n=25), references=texts)
        print("Finest topics, on the training texts: NPMI {npmi:.3f}, diversity {topic_diversity:.3f}".format(**scores))


if __name__ == "__main__":
    try:
        main()
    except TopicVaeError as error:
        sys.exit(error.format_message(lambda name: "--" + name.replace("_", "-")))
