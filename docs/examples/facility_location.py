"""Place a depot for customers who may move. There is no model, and there are no labels."""

import torch
from torch import nn

from wdro_core import robustify


class Deliveries(nn.Module):
    """The cost of serving a customer: 1 for each km, and 10 more for each km past the fourth."""

    def __init__(self):
        super().__init__()
        self.depot = nn.Parameter(torch.tensor([5.0, 5.0]))

    def forward(self, customers):
        distance = (customers - self.depot).norm(dim=1)
        return distance + 10 * (distance - 4).relu()


# Simulated customers on a 10 km square: a city and a small town.
torch.manual_seed(0)
places = torch.tensor([[3.0, 3.0]] * 170 + [[6.5, 4.0]] * 30)
customers = places + 0.4 * torch.randn(200, 2)

print(f"{'planned for':>11}  cost today  cost after a 0.4 km shift  depot")
for rho in (0, 0.4):
    deliveries = Deliveries()
    robust = robustify(deliveries, None, rho, bounds=(0, 10), seed=0)
    optimiser = torch.optim.Adam(deliveries.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 120)
    for _ in range(120):
        optimiser.zero_grad()
        robust(customers).backward()
        optimiser.step()
        schedule.step()
    risk = robustify(deliveries, None, 0.4, bounds=(0, 10), seed=0).risk(customers)
    east, north = deliveries.depot.tolist()
    print(f"{rho:>11}  {risk.empirical:>10.3f}  {risk.value:>25.3f}  ({east:.2f}, {north:.2f})")
