"""The two `PreTrainedModel`s.

`save_pretrained` copies the modules, but not this file, into the model directory. They may therefore import only
torch, NumPy, transformers, huggingface_hub and their siblings.
"""
