"""Held-out accuracy, clean and under an L2 attack, after plain, noisy and robust training.

    python contrib/benchmarks/attack.py [digits] [table] [--quick]

The attack is projected gradient ascent within a ball around each row. It shares no code with wdro.
"""

import statistics
from collections import defaultdict

import harness
import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split
from torch import nn

from wdro_core import robustify

CRITERION = nn.CrossEntropyLoss()
NOISE = {"noise of length ρ": 1, "noise of length 4ρ": 4}


def digits(seed):
    images, y = datasets.load_digits(return_X_y=True)
    parts = train_test_split(images.reshape(-1, 1, 8, 8) / 16, y, random_state=seed, stratify=y)
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)), parts


def table(seed):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, random_state=seed, stratify=y)
    parts = [(part - x.mean(0)) / x.std(0) for part in (x, x_test)]
    return nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2)), [*parts, y, y_test]


# The data, the radius of training, the bounds and the epochs.
STUDIES = {"digits": (digits, 0.5, (0, 1), 12), "table": (table, 1.0, None, 30)}


def train(model, x, y, method, rho, bounds, epochs, seed):
    robust = robustify(CRITERION, model, rho, bounds=bounds, seed=seed)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    sigma = NOISE.get(method, 0) * rho / x[0].numel() ** 0.5
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            if method == "robust":
                robust(x[rows], y[rows]).backward()
            else:
                noisy = x[rows] + sigma * torch.randn_like(x[rows])
                CRITERION(model(noisy.clamp(*bounds) if bounds else noisy), y[rows]).backward()
            optimiser.step()
        schedule.step()


def lengths(moves):
    return moves.flatten(1).norm(dim=1).clamp_min(1e-12).view(-1, *[1] * (moves.ndim - 1))


def accuracy(model, x, y, radius, bounds, steps=20):
    """Return the share of rows that stay right at every point of two attacks on their margin."""
    right = model(x).argmax(1) == y
    for start in (0, 0.5) if radius else ():
        move = torch.randn_like(x)
        move *= start * radius / lengths(move)
        for _ in range(steps):
            point = ((x + move).clamp(*bounds) if bounds else x + move).requires_grad_()
            scores = model(point)
            right &= scores.argmax(1) == y
            rivals = scores.scatter(1, y[:, None], -torch.inf).amax(1)
            (slope,) = torch.autograd.grad((rivals - scores[range(len(y)), y]).sum(), point)
            move = point.detach() - x + radius / 4 * slope / lengths(slope)
            move *= (radius / lengths(move)).clamp_max(1)
    return right.float().mean().item()


def study(name, quick):
    load, rho, bounds, epochs = STUDIES[name]
    seeds, found = range(2 if quick else 5), defaultdict(lambda: defaultdict(list))
    for method in ("plain", *NOISE, "robust"):
        for seed in seeds:
            torch.manual_seed(seed)
            model, parts = load(seed)
            x, x_test = (torch.tensor(part, dtype=torch.float32) for part in parts[:2])
            y, y_test = map(torch.tensor, parts[2:])
            train(model, x, y, method, rho, bounds, 1 if quick else epochs, seed)
            for radius in (0, rho / 2, rho, 1.5 * rho):
                column = f"attack of {radius:g}" if radius else "clean"
                found[method][column].append(100 * accuracy(model, x_test, y_test, radius, bounds))
    rows = [
        {"training": method}
        | {
            column: f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
            for column, values in columns.items()
        }
        for method, columns in found.items()
    ]
    title = f"{name}, ρ = {rho}: accuracy in %, mean ± standard deviation of {len(seeds)} seeds"
    harness.print_table(title, rows)


if __name__ == "__main__":
    given = harness.options(__doc__, STUDIES)
    for section in given.sections:
        study(section, given.quick)
