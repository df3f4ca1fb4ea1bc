"""The GPU benchmark's jobs, built from configs. A CPU gets the same models at toy sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from benchmarks.workloads import Ready, mlp, ready, tokens
from evtrain.cli.demo import GPT


@dataclass
class Job:
    title: str
    model: Callable[[], nn.Module]
    data: Callable[[int], Ready]
    launch_bound: bool = True
    needs: tuple[str, ...] = ("transformers",)
    autocast: bool = True
    compiled: bool = False  # for every contender


def resnet(layer_type, depths, widths, classes):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": depths, "hidden_sizes": widths, "num_labels": classes}
    return ResNetForImageClassification(ResNetConfig(layer_type=layer_type, **sizes))


def bert(layers, width):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = BertConfig(num_attention_heads=width // 64, vocab_size=40 * width, **sizes)
    return BertForSequenceClassification(config)


def llama(layers, width, inner, vocabulary, head_size):
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = width // head_size
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": max(heads // 4, 1)}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))


def lora(base):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))


def gpt2(layers, width, vocabulary):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "vocab_size": vocabulary}
    return GPT2LMHeadModel(GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes))


def sentences(size, length):
    return lambda steps: Ready((x, y[:, 0] % 2) for x, y in tokens(size, length, 256)(steps))


def jobs(full_size):
    def size(full, toy):
        return full if full_size else toy

    widths = size([64, 128, 256, 512], [8])
    vocabulary = size(50257, 256)
    language = Job(
        "GPT-2 124M, 16 x 1024",
        lambda: gpt2(*size((12, 768), (1, 64)), vocabulary),
        tokens(*size((16, 1024), (2, 8)), vocabulary),
        launch_bound=False,
    )
    blocks = Job(
        "3 blocks of an 8B Llama's shape, 4 x 2048",
        lambda: llama(*size((3, 4096, 14336, 1024, 128), (1, 32, 32, 256, 16))),
        tokens(*size((4, 2048), (2, 8)), 256),
        launch_bound=False,
    )
    return {
        "mlp": Job(
            "MLP 784-256-256-10, 64 rows",
            lambda: mlp(784, 256, 256, 10),
            ready(64, [784], 10),
            needs=(),
            autocast=False,
        ),
        "gpt": Job(
            "The demo's GPT, 8 x 64",
            lambda: GPT(*size((128, 4), (16, 1))),
            tokens(*size((8, 64), (2, 8)), 256),
            needs=(),
        ),
        "resnet18": Job(
            "ResNet-18, 128 x 32 x 32",
            lambda: resnet("basic", size([2, 2, 2, 2], [1]), widths, 10),
            ready(size(128, 2), [3, 32, 32], 10),
        ),
        "bert": Job(
            "BERT-base, 16 x 128",
            lambda: bert(*size((12, 768), (1, 64))),
            sentences(*size((16, 128), (2, 8))),
        ),
        "lora": Job(
            "LoRA on a 16-layer Llama of width 1024, 2 x 512",
            lambda: lora(llama(*size((16, 1024, 2816, 32000, 64), (1, 32, 32, 256, 16)))),
            tokens(*size((2, 512), (2, 8)), 256),
            needs=("transformers", "peft"),
        ),
        "resnet50": Job(
            "ResNet-50, 256 x 224 x 224",
            lambda: resnet("bottleneck", size([3, 4, 6, 3], [1]), [4 * w for w in widths], 1000),
            ready(size(256, 2), size([3, 224, 224], [3, 32, 32]), 1000),
            launch_bound=False,
        ),
        "gpt2": language,
        "llama": blocks,
        "gpt2-compiled": replace(language, title=f"{language.title}, compiled", compiled=True),
        "llama-compiled": replace(blocks, title=f"{blocks.title}, compiled", compiled=True),
    }
