"""wdro beside projected gradient ascent (PGD): what a step finds, and training at equal time.

    python contrib/benchmarks/attack.py [search] [time] [train] [--quick]
        [--device cuda] [--models mlp,resnet] [--seeds 5]

search: the excess loss that a default step finds on a plainly trained model, beside 20-step PGD's.
time:   how many steps each method fits into the time of PGD training. Run it on a quiet machine.
train:  held-out accuracy under attack after that many steps. It measures no time.

`time` writes its step counts to .peers/attack-steps.json, for `train`. Without that file, `train`
counts passes through the model instead. The attack shares no code with wdro.
"""

import json
import statistics
from functools import partial
from pathlib import Path

import harness
import networks
import torch
from networks import BATCH, CRITERION

from wdro_core import robustify

STEPS_FILE = Path(__file__).parent / ".peers" / "attack-steps.json"
BASELINE, PGD_STEPS = "3-step PGD", 3
# The baseline's steps, in batches of 64.
BUDGETS = {"mlp": 600, "small-cnn": 1000, "deep-cnn": 500, "resnet": 300}


def plain(study, seed):
    return lambda x, y: CRITERION(study.model(x), y)


def noisy(study, seed):
    def loss(x, y):
        x = x + 4 * study.rho / x[0].numel() ** 0.5 * torch.randn_like(x)
        return CRITERION(study.model(x.clamp(*study.bounds) if study.bounds else x), y)

    return loss


def attacked(study, x, y, steps):
    study.model.eval()
    return networks.ascend(
        lambda z: CRITERION(study.model(z), y), x, study.rho, study.bounds, steps
    )


def pgd(study, seed, steps=PGD_STEPS):
    def loss(x, y):
        points = attacked(study, x, y, steps)
        return CRITERION(study.model.train()(points), y)

    return loss


def wdro(study, seed, **options):
    return robustify(CRITERION, study.model, study.rho, bounds=study.bounds, seed=seed, **options)


METHODS = {
    BASELINE: pgd,
    "2-step PGD": partial(pgd, steps=2),
    # Its two gradients were chosen on the seeds from 100 up, which the study does not use.
    "wdro, per row, steps=2": partial(wdro, per_row=True, steps=2),
    "wdro, per row": partial(wdro, per_row=True),
    "wdro": wdro,
    "noise of length 4ρ": noisy,
}


def pass_counter(model):
    """Return a clock that counts a forward pass as 1, and either kind of gradient as 1 more."""
    rows = [0.0]

    def count(module, inputs, outputs):
        rows[0] += len(outputs) * (3 if module.training else 1 + torch.is_grad_enabled())

    model.register_forward_hook(count)
    return lambda: rows[0] / BATCH


def cost_of_run(name, method, steps, device, timed):
    """Return the seconds or the passes of a whole run, with wdro's checks, on a seed of its own."""
    study = networks.load(name, 100, device)
    clock = partial(networks.now, device) if timed else pass_counter(study.model)
    start = clock()
    networks.train(study, METHODS[method](study, 100), steps)
    return clock() - start


def equal_steps(name, budget, device, timed):
    """Return the steps that each method takes in what the baseline spends on its budget."""
    cost = partial(cost_of_run, name, device=device, timed=timed)
    cost(BASELINE, 5)  # the first steps of a process are slow
    sample = budget // 4  # these methods' steps all cost the same
    spent = cost(BASELINE, sample) * budget / sample
    steps = {BASELINE: budget}
    for method in list(METHODS)[1:]:
        # wdro's checks are most frequent at first, so its trial is about as long as its run.
        trial = budget if "steps" in method else budget // 2 if "wdro" in method else sample
        steps[method] = max(1, round(trial * spent / cost(method, trial)))
    return steps


def time_section(names, given):
    steps = {name: equal_steps(name, budget(name, given), given.device, True) for name in names}
    if not given.quick:
        STEPS_FILE.parent.mkdir(exist_ok=True)
        STEPS_FILE.write_text(json.dumps(steps))
    harness.print_table("Steps in equal time", [{"model": n} | row for n, row in steps.items()])


def budget(name, given):
    return 12 if given.quick else BUDGETS[name]


def train_section(names, given):
    timed = json.loads(STEPS_FILE.read_text()) if STEPS_FILE.exists() and not given.quick else {}
    seeds = range(2 if given.quick else int(given.seeds))
    for name in names:
        steps = timed.get(name) or equal_steps(name, budget(name, given), given.device, False)
        rows, baseline = [], None
        for method, count in steps.items():
            found = []
            for seed in seeds:
                study = networks.load(name, seed, given.device)
                networks.train(study, METHODS[method](study, seed), count)
                study.model.requires_grad_(False)
                found.append([100 * networks.accuracy(study, r * study.rho) for r in (0, 1, 1.5)])
            found = torch.tensor(found)
            baseline = found if baseline is None else baseline
            row = {"training": method, "steps": count}
            row |= dict(zip(("clean", "at ρ", "at 1.5ρ"), map(summary, found.T), strict=True))
            rows.append(row | {"at ρ, less PGD's": summary((found - baseline)[:, 1])})
        basis = "time" if name in timed else "passes"
        title = f"{name}, ρ = {study.rho}, equal {basis}: accuracy in %, ± its standard error"
        harness.print_table(title, rows)


def summary(values):
    return f"{values.mean():.1f} ± {values.std() / len(values) ** 0.5:.1f}"


def search_section(names, given):
    rows = []
    for name in names:
        study = networks.load(name, 0, given.device)
        networks.train(study, plain(study, 0), 12 if given.quick else 150)
        robust, model, ratios = wdro(study, 0), study.model, []
        for x, y in list(zip(study.x.split(BATCH), study.y.split(BATCH), strict=True))[:5]:
            unmoved = CRITERION(model(x), y)
            excess = CRITERION(model(attacked(study, x, y, 20)), y) - unmoved
            ratios.append(((robust(x, y) - unmoved) / excess).item())
        state = robust.diagnostics()
        rows.append(
            {
                "model": name,
                "mean ratio": statistics.mean(ratios),
                "least ratio": min(ratios),
                "spent / budget": state.spent / state.budget,
                "gradients": state.search_passes,
                "search_share": state.search_share,
            }
        )
    harness.print_table("A default step's excess over 20-step PGD's (goal: 0.9), 5 batches", rows)


SECTIONS = {"search": search_section, "time": time_section, "train": train_section}

if __name__ == "__main__":
    words = networks.take_options(device="cpu", models=",".join(networks.STUDIES))
    given = harness.options(__doc__, SECTIONS, seeds=5)
    vars(given).update(vars(words))
    for section in given.sections:
        SECTIONS[section](given.models.split(","), given)
