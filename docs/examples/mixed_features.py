"""Train a logistic regression whose numbers, categories and labels may all shift."""

import torch
from torch import nn

from wdro_core import robustify

# Simulated customers: two numbers, a region of four levels (one-hot) and a yes or no (±1).
torch.manual_seed(0)
region = nn.functional.one_hot(torch.randint(4, (300,)))
x = torch.cat([torch.randn(300, 2), region, torch.randn(300, 1).sign()], dim=1)
y = torch.bernoulli(torch.sigmoid(x @ torch.tensor([2, -1, 1.5, 0, 0, -1.5, 1])))

cost = {
    "name": "mixed",
    "n_continuous_features": 2,
    "groups": [4, 1],
    "category_cost": [1.0, 0.5],
    "label_cost": 2.0,
    "power": 1,
}
criterion = nn.BCEWithLogitsLoss()

print(f"{'trained at':>10}  plain risk  risk at radius 0.1")
for rho in (0, 0.1):
    model = nn.Linear(7, 1)
    robust = robustify(criterion, model, rho, cost, "mixed-features", seed=0)
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(80):
        optimiser.zero_grad()
        robust(x, y).backward()
        optimiser.step()
    worst = robustify(criterion, model, 0.1, cost, "mixed-features", seed=0).worst_case(x, y)
    print(f"{rho:>10}  {worst.risk.empirical:>10.3f}  {worst.risk.value:.3f}")

for name, changed in {
    "region": (worst.points[..., 2:6] != x[:, 2:6]).any(-1),
    "yes or no": worst.points[..., 6] != x[:, 6],
    "label": worst.labels != y,
}.items():
    share = (worst.probabilities * changed).sum(0).mean()
    print(f"The worst case changes the {name} of {share:.1%} of customers.")
