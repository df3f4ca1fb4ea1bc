"""A GAN that learns points on a ring: two phases, each with its own optimizer.

python examples/gan.py [steps]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import evtrain


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)
    )


def generate(gan, like):
    return gan.generator(torch.randn(len(like), 8, device=like.device))


def critic_loss(gan, real):
    fake = generate(gan, real).detach()
    return (F.softplus(-gan.critic(real)) + F.softplus(gan.critic(fake))).mean()


def generator_loss(gan, real):
    return F.softplus(-gan.critic(generate(gan, real))).mean()


def ring():
    while True:
        yield 2 * F.normalize(torch.randn(128, 2)) + 0.05 * torch.randn(128, 2)


def main(steps=2000):
    evtrain.seed(0)
    gan = nn.ModuleDict({"critic": mlp(2, 1), "generator": mlp(8, 2)})
    trainer = evtrain.Trainer(
        gan,
        {"critic": critic_loss, "generator": generator_loss},
        {name: torch.optim.Adam(part.parameters(), 2e-3, (0.5, 0.9)) for name, part in gan.items()},
    )
    trainer.fit(evtrain.per_rank(ring()), steps=int(steps))
    radii = torch.cat(trainer.predict(evtrain.per_rank([torch.empty(1000)]), generate)).norm(dim=1)
    if trainer.world.rank == 0:
        print(f"radius: {radii.mean():.2f} ± {radii.std():.2f}, where the ring's is 2.00")


if __name__ == "__main__":
    main(*sys.argv[1:])
