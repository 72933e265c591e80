"""Place three depots for customers who may move. There is no model, and there are no labels."""

import torch
from torch import nn

from wdro_core import robustify


class Deliveries(nn.Module):
    """The cost of serving a customer: the squared distance from the nearest depot."""

    def __init__(self, depots):
        super().__init__()
        self.depots = nn.Parameter(depots.clone())

    def forward(self, customers):
        return (customers[:, None] - self.depots).square().sum(-1).amin(1)


# Simulated customers on a 10 km square: a city, a town and a few farms.
torch.manual_seed(0)
places = torch.tensor([[3.0, 3.0]] * 150 + [[7.0, 4.0]] * 40 + [[5.0, 8.0]] * 10)
customers = (places + 0.6 * torch.randn(200, 2)).clamp(0, 10)

print(f"{'planned for':>11}  cost today  cost after a 1.5 km shift  depots")
for rho in (0, 1.5):
    deliveries = Deliveries(customers[[0, 150, 190]])
    robust = robustify(deliveries, None, rho, bounds=(0, 10), seed=0)
    optimiser = torch.optim.Adam(deliveries.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 120)
    for _ in range(120):
        optimiser.zero_grad()
        robust(customers).backward()
        optimiser.step()
        schedule.step()
    risk = robustify(deliveries, None, 1.5, bounds=(0, 10), seed=0).risk(customers)
    depots = " ".join(f"({east:.1f}, {north:.1f})" for east, north in deliveries.depots.tolist())
    print(f"{rho:>11}  {risk.empirical:>10.3f}  {risk.value:<25.3f}  {depots}")
