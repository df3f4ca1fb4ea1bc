"""Each rank's peak memory while a LoRA model is loaded and exported, beside the size of its shard.

Run it with `python -m benchmarks.memory`, on Linux. It starts two new ranks for each row, on CPUs,
where a process's resident memory covers both the host's part and the device's.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import evtrain
from evtrain.sharding import find_blocks
from evtrain_plugins import Pretrained

RANKS, BACKENDS = 2, ("fsdp", "zero3")
# The width, the MLP's width, the layers and the vocabulary. The warm-up makes the libraries load
# their code before the baseline is taken. The last has the sizes of SmolLM2-135M.
WARM_UP = (64, 128, 2, 4096)
SIZES = {
    "small": (768, 1536, 8, 4096),
    "large": (1536, 3072, 22, 4096),
    "vocabulary": (576, 1536, 30, 49152),
}


def write_model(folder, width, inner, layers, vocabulary):
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=8,
        tie_word_embeddings=True,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="1GB")


def status(field):
    """In MB. Pages of mapped files count."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def peak_during(work, baseline):
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present
    work()
    return status("VmHWM") - baseline


def megabytes(module):
    return sum(parameter.nbytes for parameter in module.parameters()) / 1e6


class Job:
    """Its methods are the columns, and run in this order."""

    COLUMNS = ("load", "adapter", "merged")

    def __init__(self, backend, folder):
        self.backend, self.folder = backend, folder
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
            self.model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
        self.size, blocks = megabytes(self.model), find_blocks(self.model)
        self.block, self.outside = megabytes(blocks[0]), self.size - sum(map(megabytes, blocks))

    def load(self):
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.trainer = evtrain.Trainer(
            self.model,
            lambda model, batch: model(batch, labels=batch).loss,
            torch.optim.AdamW(trained),
            packs=[self.backend, Pretrained(self.folder)],
            without=["progress"],
        )
        self.trainer.layout.shards()  # its first use loads and shards the model

    def adapter(self):
        self.trainer.export(self.folder.with_name("adapter"))

    def merged(self):
        self.trainer.export(self.folder.with_name("merged"), merge=True)


def measure(backend, folder):
    warm_up = Job(backend, folder.with_name("warm-up"))
    for column in Job.COLUMNS:
        getattr(warm_up, column)()
    world, baseline = evtrain.world(), status("VmRSS")
    job = Job(backend, folder)
    peaks = [world.all_gather(peak_during(getattr(job, c), baseline)) for c in Job.COLUMNS]
    sizes = (job.size, job.size / world.size, job.block, job.outside)
    if world.rank == 0:
        row = f"{backend:<8}{folder.name:<12}" + "".join(f"{size:>9.0f}" for size in sizes)
        print(row + "".join(f"{' / '.join(f'{p:.0f}' for p in each):>18}" for each in peaks))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, size in (SIZES | {"warm-up": WARM_UP}).items():
            write_model(Path(scratch, name), *size)
        header = f"{'MB:':<20}    model    shard    block  outside"
        print(header + "".join(f"{f'{column}, by rank':>18}" for column in Job.COLUMNS), flush=True)
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        for backend in BACKENDS:
            for name in SIZES:
                arguments = ["-m", "benchmarks.memory", backend, str(Path(scratch, name))]
                subprocess.run(
                    [*launch, "--standalone", "--local-addr=127.0.0.1", *arguments],
                    env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                    check=True,
                )


if __name__ == "__main__":
    measure(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
