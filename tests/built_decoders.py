"""Decoders from onnxruntime-genai's model builder, kept in the zoo's folder.

All that are missing are built by one child process, since importing torch takes longer than the tiny ones do.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from anygpu_models import zoo

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = ("cpu", "webgpu")
SHARED = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
# Each architecture's class in transformers, and what it needs beyond the shared settings.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {}),
    "phi4": (
        "Phi3ForCausalLM",
        {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 64, "rope_scaling": LONGROPE},
    ),
    "qwen3": ("Qwen3ForCausalLM", {"tie_word_embeddings": True}),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": MROPE | {"mrope_interleaved": True},
        },
    ),
    "gemma3": ("Gemma3ForCausalLM", WINDOWS | {"query_pre_attn_scalar": 32}),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "gpt_oss": ("GptOssForCausalLM", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}
TINY = [f"{name}-{form}" for name in ARCHITECTURES for form in FORMS]


def built(name):
    """The folder of one of TINY, or of "smollm2"."""
    home = zoo.folder() / f"genai-{importlib.metadata.version('onnxruntime-genai')}"
    if not (home / name).exists():
        missing = [each for each in (TINY if name in TINY else [name]) if not (home / each).exists()]
        subprocess.run([sys.executable, __file__, home, *missing], check=True, stdout=subprocess.DEVNULL)
    return home / name


def _save_random(name, folder):
    import torch
    import transformers
    from tiny_decoders import TEMPLATE, byte_tokenizer

    class_name, own = ARCHITECTURES[name]
    kind, settings = getattr(transformers, class_name), SHARED | own
    if name == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
        settings = {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    network = kind(kind.config_class(**settings))
    with torch.no_grad():  # Norms start as ones and biases as zeros, which would hide their misuse.
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    if name == "gpt_oss":
        _add_mxfp4_experts(Path(folder, "model.safetensors"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **tokens).save_pretrained(folder)


def _add_mxfp4_experts(path):
    """The builder reads gpt-oss's experts only in the form in which they were published."""
    from safetensors.numpy import load_file, save_file

    tensors, random = load_file(path), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, k, n = tensors[name].shape
        tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, n, k // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(121, 124, (experts, n, k // 32), np.uint8)
    save_file(tensors, path, {"format": "pt"})


def _build(name, home):
    from onnxruntime_genai.models import builder

    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        source, output, cache = (str(Path(scratch, part)) for part in ("source", "output", "cache"))
        if name == "smollm2":
            from huggingface_hub import snapshot_download

            source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            form = "cpu"
        else:
            architecture, form = name.split("-")
            _save_random(architecture, source)
        # Level 4, the default, lets onnxruntime round activations to 8 bits, which would blur the reference.
        options = ["hf_token=false", "accuracy_level=0", "exclude_embeds=false"]
        arguments = None, source, output, "int4", form, cache
        parsed = builder.parse_extra_options(*arguments, options)
        if name.startswith("gemma3"):  # The builder knows only the settings that transformers 4 had for it.
            config = parsed["hf_details"]["hf_config"]
            config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
            config.rope_parameters |= config.rope_parameters["full_attention"]
        builder.create_model(*arguments, **parsed)
        Path(output).rename(home / name)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        _build(each, Path(sys.argv[1]))
