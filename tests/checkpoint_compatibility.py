"""Check that saved models load without topicvae, and give the same results under two releases of transformers.

`make compatibility` runs `python tests/checkpoint_compatibility.py DIRECTORY`, where DIRECTORY holds the older release.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from base_models import save_base_model
from released_models import FIXTURES
from synthetic_corpora import make_two_topic_corpus

from topicvae import TopicGenerator, TopicModel

GENERATION_SCRIPT = """
import json, sys, warnings
sys.modules["topicvae"] = sys.modules["peft"] = None
import torch, transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

OPTIONS = {
    "fast sampling": {},
    "standard sampling": {"top_k": 5},
    "greedy": {"do_sample": False},
    "no cache": {"do_sample": False, "use_cache": False},
    "beams": {"do_sample": False, "num_beams": 3},
    "guidance": {"do_sample": False, "guidance_scale": 1.5},
}
texts = {}
for name, directory in json.loads(sys.argv[1]).items():
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    if name.startswith("dcetm"):
        inputs = tokenizer(list(tokenizer.get_vocab()), padding=True, return_tensors="pt")
        proportions = AutoModel.from_pretrained(directory, trust_remote_code=True)(**inputs).proportions[0]
        texts[f"{name}, mean proportions"] = [f"{value:.4f}" for value in proportions.mean(0).tolist()]
        continue
    model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    inputs = tokenizer(["We saw a", "The"], padding=True, return_tensors="pt")
    with warnings.catch_warnings(action="error", category=FutureWarning):
        for mode, options in OPTIONS.items():
            torch.manual_seed(0)
            output_ids = model.generate(**inputs, topic=[0, 1], max_new_tokens=12, **options)
            texts[f"{name}, {mode}"] = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
        texts[f"{name}, loss"] = f"{model(**inputs, labels=inputs.input_ids).loss.item():.3f}"
print(json.dumps([transformers.__version__, texts]))
"""


def save_models(directory):
    """Save two topic models and a generator for each kind of decoder, and return their directories by name."""
    for name in ("dcetm-2-static", "dcetm-3"):
        TopicModel.from_pretrained(FIXTURES / name).save_pretrained(directory / name)
        yield name, str(directory / name)
    for name in ("lstm", "gpt2", "llama"):
        decoder = None if name == "lstm" else save_base_model(directory / f"base-{name}", name)
        generator = TopicGenerator(2, decoder=decoder, device="cpu", settings={"max_steps": 40, "learning_rate": 0.01})
        generator.fit(make_two_topic_corpus()[0]).save_pretrained(directory / name)
        yield name, str(directory / name)


def generate_texts(model_directories, python_path, cache_directory):
    """Return the version of transformers and the generated texts, from a process that cannot import topicvae."""
    environment = os.environ | {"PYTHONPATH": python_path, "HF_HOME": str(cache_directory), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", GENERATION_SCRIPT, json.dumps(model_directories)]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def compare_releases(old_release_directory):
    with tempfile.TemporaryDirectory() as name:
        model_directories = dict(save_models(Path(name)))
        old_version, old_texts = generate_texts(model_directories, old_release_directory, Path(name, "old-cache"))
        new_version, new_texts = generate_texts(model_directories, "", Path(name, "new-cache"))
    assert old_version != new_version, f"{old_release_directory} holds no other release of transformers."
    for case, texts in new_texts.items():
        assert texts == old_texts[case], f"{case}: {texts} under {new_version}, {old_texts[case]} under {old_version}"
        print(f"{case}: {texts}")
    print(f"All {len(new_texts)} results are the same under transformers {old_version} and {new_version}.")


if __name__ == "__main__":
    compare_releases(sys.argv[1])
