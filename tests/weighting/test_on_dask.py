"""Weighting on a real cluster of worker processes, on loopback."""

import datetime
import os
import pickle
import signal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from workloads import panel

from wdro_core import InfeasibleError, InputError, weigh
from wdro_core.weighting import targets_from


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A table and its files. They are sorted, so most lack some levels, and one is empty."""
    table, shares = panel(4000)
    rng = np.random.default_rng(1)
    table = table[["v0", "v1", "v4"]].astype(str).sort_values("v4", ignore_index=True)
    table["x"] = np.where(rng.random(4000) < 0.1, np.nan, rng.normal(5e8, 1e8, 4000))
    table.loc[:900, "x"] = np.nan
    table.loc[rng.choice(4000, 50), "v1"] = None
    table["base"] = rng.uniform(1, 3, 4000) * (rng.random(4000) > 0.02)
    folder = tmp_path_factory.mktemp("rows")
    for number, (start, stop) in enumerate([(0, 700), (700, 700), (700, 2500), (2500, 4000)]):
        table[start:stop].to_parquet(folder / f"{number}.parquet", index=False)
    targets = [{"column": name, "shares": shares[name]} for name in ("v0", "v1", "v4")]
    return table, dd.read_parquet(folder), [*targets, {"column": "x", "mean": 5.1e8}]


SOFT = ["kl", {"name": "inequality", "lower": -0.01, "upper": 0.01}, "least-squares", "equality"]


@pytest.mark.parametrize(
    ("options", "losses"),
    [
        ({"base_weight": "base"}, None),
        ({"regularizer": "chi-square", "weight_bounds": (0.6, 1.6)}, None),
        ({"regularizer": "logit", "base_weight": "base", "ratio_bounds": (0.4, 2.2)}, None),
        ({"regularizer": "entropy", "base_weight": "base", "lam": 0.01}, SOFT),
    ],
)
def test_everything_equals_the_result_in_memory(client, data, options, losses):
    table, frame, targets = data
    if losses:
        targets = [target | {"loss": loss} for target, loss in zip(targets, losses, strict=True)]
    here, there = weigh(table, targets, **options), weigh(frame, targets, **options)
    assert isinstance(there.weights, dd.Series)
    np.testing.assert_allclose(there.weights.compute(), here.weights, rtol=1e-9)
    for name in "effective_sample_size", "design_effect", "weight_range", "rows_at_bound":
        assert getattr(there, name) == pytest.approx(getattr(here, name), rel=1e-9)
    assert there.missing == here.missing
    for ours, theirs in zip(here.balance, there.balance, strict=True):
        assert (theirs.before, theirs.after) == pytest.approx((ours.before, ours.after), rel=1e-9)


def test_a_worker_killed_mid_solve_changes_nothing(client, data):
    table, frame, targets = data
    killed = []

    def kill_one(iteration, error):
        if iteration == 2:
            holder = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
            killed.append(client.run(os.getpid, workers=[holder])[holder])
            os.kill(killed[0], signal.SIGKILL)

    weights = weigh(frame, targets, "base", progress=kill_one).weights.compute()
    client.wait_for_workers(2)
    assert killed[0] not in client.run(os.getpid).values()
    np.testing.assert_allclose(weights, weigh(table, targets, "base").weights, rtol=1e-9)


def test_only_small_arrays_reach_the_client(client, data, monkeypatch):
    _, frame, targets = data
    sizes, gather = [], client.gather

    def measured(*arguments, **options):
        results = gather(*arguments, **options)
        sizes.append(len(pickle.dumps(results)))
        return results

    monkeypatch.setattr(client, "gather", measured)
    weigh(frame, targets[:1], "base")
    assert len(sizes) > 3
    assert max(sizes) < 1500  # one byte for each row would be 4,000


def test_infeasible_targets_are_named(client, data):
    _, frame, targets = data
    with pytest.raises(InfeasibleError, match="the mean of x = ") as caught:
        weigh(
            frame[["v0", "x"]].repartition(npartitions=2),
            [targets[0], {"column": "x", "mean": 2e9}],
        )
    assert caught.value.conflict == ("x",)


def test_bad_rows_are_named_with_their_partition(client, data):
    _, frame, targets = data
    with pytest.raises(InputError, match=r"In partition \d: v0 has rows with 'L1'"):
        weigh(frame, [{"column": "v0", "shares": {"L0": 1}}])
    with pytest.raises(InputError, match="no column 'v9'"):
        weigh(frame, [targets[0] | {"column": "v9"}])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"same_within": "v4"}, "same_within"),
        ({"by": "v0"}, "by"),
        ({"regularizer": "zero"}, "ADMM"),
        ({"method": "admm"}, "ADMM"),
        ({"base_weight": np.ones(4000)}, "An array of base weights"),
        ({"regularizer": {"name": "kl", "prior": np.ones(4000)}}, "A regularizer with a prior"),
    ],
)
def test_what_cannot_be_distributed_is_refused_by_name(client, data, options, named):
    _, frame, targets = data
    with pytest.raises(InputError, match=f"^{named}.* cannot run on a Dask DataFrame"):
        weigh(frame, targets[:1], **options)


def test_estimates_equal_those_in_memory(client, data):
    table, frame, targets = data
    found, expected = (weigh(each, targets[:2], "base") for each in (frame, table))
    for design in {"strata": "v0"}, {"cluster": "v4"}:
        figures = [each.mean("x", **design) for each in (found, expected)]
        np.testing.assert_allclose(*([e.se, *e.shift_interval] for e in figures), 1e-8)


def test_population_tables_are_never_collected(client, data):
    _, frame, _ = data
    with pytest.raises(InputError, match="in memory"):
        targets_from(frame, ["v0"])


def test_weights_are_written_beside_their_rows(client, data, tmp_path):
    table, frame, targets = data
    result, out = weigh(frame, targets[:1], "base"), tmp_path / "out"
    result.write_parquet(out)
    written = pd.read_parquet(out)
    pd.testing.assert_frame_equal(written[["x", "base"]], table[["x", "base"]])
    np.testing.assert_allclose(written["weight"], weigh(table, targets[:1], "base").weights, 1e-9)
    with pytest.raises(InputError, match="earlier weights"):
        result.write_parquet(out)
    result.write_parquet(out, column="w", overwrite=True)
    assert list(pd.read_parquet(out)) == [*table, "w"]
    with pytest.raises(InputError, match="already has a column 'x'"):
        result.write_parquet(tmp_path / "other", column="x")
    with pytest.raises(InputError, match="wdro did not write"):
        result.write_parquet(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_partitions_of_differing_types_are_written_as_one_table(client, tmp_path):
    day = datetime.date(2020, 1, 2)
    parts = [
        pd.DataFrame({"day": [None] * 2, "tag": pd.Categorical(["a", "b"]), "g": [0, 1]}),
        pd.DataFrame({"day": day, "tag": pd.Categorical(map(str, range(200))), "g": [0, 1] * 100}),
    ]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(lambda i: parts[i], [0, 1], meta=parts[1][:0], enforce_metadata=False)
        weigh(frame, [{"column": "g", "shares": {0: 0.4, 1: 0.6}}]).write_parquet(tmp_path / "out")
    written = pd.read_parquet(tmp_path / "out")
    assert written["day"].tolist() == [None] * 2 + [day] * 200
    assert written["tag"].tolist() == ["a", "b", *map(str, range(200))]


@pytest.mark.parametrize("change", ["fails", "shrinks"])
def test_a_write_that_goes_wrong_leaves_earlier_output_and_nothing_else(
    client, data, tmp_path, change
):
    _, frame, targets = data
    switch, out = tmp_path / "switch", tmp_path / "results" / "out"

    def unreliable(partition):
        if switch.exists() and len(partition) == 1500:
            if change == "fails":
                raise OSError("the disk went away")
            return partition[:-1]
        return partition

    result = weigh(frame.map_partitions(unreliable), targets[:1])
    result.write_parquet(out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    switch.touch()
    for folder in out, out.with_name("fresh"):
        with pytest.raises((OSError, InputError), match=r"went away|have changed"):
            result.write_parquet(folder, overwrite=True)
    assert list(out.parent.iterdir()) == [out]
    assert {path: path.read_bytes() for path in out.iterdir()} == before
