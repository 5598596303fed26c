"""A domain-adversarial term (Ganin and Lempitsky, 2015) in stage 2. Takes a corpus's root, and further configs."""

import sys

import torch
from torch import nn

import sedfbda
from sedfbda.losses import Term


class DomainAdversary(Term):
    """A critic learns to tell source frames from target frames, and the backbone learns to fool it."""

    def __init__(self, weight: float = 1.0, hidden: int = 32):
        super().__init__(weight)
        self.hidden = hidden

    def build(self, network):
        self.critic = nn.Sequential(
            nn.Linear(network.backbone.latent_size, self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, 1),
        )

    def forward(self, step):
        source, target = step.source.latent, step.target.latent  # (rows, frames, latent)
        latent = torch.cat([source, target])
        logits = self.critic(2 * latent.detach() - latent)  # the same values, with the gradient reversed
        is_target = torch.ones_like(logits)
        is_target[: len(source)] = 0
        step.logged["critic_accuracy"] = ((logits > 0) == is_target).float().mean()
        return nn.functional.binary_cross_entropy_with_logits(logits, is_target)


if __name__ == "__main__":
    adversary = DomainAdversary(weight=10)
    settings = {"data.root": sys.argv[1], "adapt.model.terms": [adversary]}
    run = sedfbda.fit("best.yaml", "cpu.yaml", settings, *sys.argv[2:])
    print(run.metrics["candidates"])
