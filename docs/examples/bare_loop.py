"""The transport loss in a bare PyTorch loop: a classifier learns to ignore a shift between two domains."""

import torch

from sedfbda.losses import TransportLoss, binary_cross_entropy


def frames(count, shift=0.0):
    """Features and labels of two classes and of silence. The target domain is shifted."""
    kinds = torch.eye(3)[torch.randint(3, (count,))]
    return 3 * kinds + 0.3 * torch.randn(count, 3) + shift, kinds[:, :2]


encoder, head = torch.nn.Linear(3, 8), torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.Sigmoid())
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 0.02)
transport = TransportLoss(alpha=0.2, beta=5.0)

for _ in range(300):
    (source, labels), (target, _) = frames(60), frames(60, shift=1.0)
    source, target = encoder(source), encoder(target)
    result = transport(source, labels, target, pseudo=head(target))
    loss = 100 * binary_cross_entropy(head(source), labels) + result.active + result.inactive
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(result.diagnostics())
