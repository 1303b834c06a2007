"""Saving a choice, and loading it to skip the search."""

import json
from pathlib import Path

import jax
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.planner import search
from tests.oracle import assert_same, mlp, sgd_step

STORED = Path(__file__).with_name("choice_v1.json")
LATEST = STORED.with_name("choice_v2.json")
ARGS = mlp()


@pytest.mark.parametrize("stored", [STORED, LATEST], ids=["version 1", "version 2"])
def test_each_version_loads_runs_and_saves_as_the_latest(stored, tmp_path):
    choice = ap.Choice.load(stored)
    assert (
        str(choice) == "(pp=2, fsdp=2, tp=2), FSDP stage 2, 4 micro-batches, ZBH1, recompute layers"
    )
    step = ap.parallelize(sgd_step, choice=stored)
    assert_same(step(*ARGS), jax.jit(sgd_step)(*ARGS))
    step.plan(*ARGS).choice.save(tmp_path / "choice.json")
    assert (tmp_path / "choice.json").read_text() == LATEST.read_text()


def with_sorted_keys(path, copy):
    copy.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    return copy


def test_a_formatter_that_sorts_keys_changes_nothing(tmp_path):
    shardings = {"params.1.w": P("tp"), "*.w": P(None, "tp")}
    strategy = ap.Strategy(pipeline={"accumulate_steps": 2})
    (choice := ap.Choice(ap.make_mesh(tp=2, dp=4), strategy, shardings)).save(tmp_path / "a")
    found = ap.Choice.load(with_sorted_keys(tmp_path / "a", tmp_path / "b"))
    assert found == choice and [*found.shardings] == [*shardings]
    with pytest.warns(UserWarning, match="have been sorted"):
        ap.Choice.load(with_sorted_keys(STORED, tmp_path / "b"))


def test_a_loaded_choice_gives_the_same_plan_without_a_search(tmp_path, monkeypatch):
    options = {"strategy": {"auto": {"devices": 4}, "pipeline": {"accumulate_steps": 2}}}
    found = ap.parallelize(sgd_step, **options).plan(*mlp(width=512))
    found.choice.save(tmp_path / "choice.json")
    assert ap.Choice.load(tmp_path / "choice.json") == found.choice
    monkeypatch.setattr(search, "Analysis", None)
    again = ap.parallelize(sgd_step, choice=tmp_path / "choice.json", **options).plan(
        *mlp(width=512)
    )
    assert (again.layouts, again.collectives) == (found.layouts, found.collectives)


def test_own_meshes_schedules_and_placements_survive(tmp_path):
    pipeline = {"schedule_mode": ap.make_schedule("VPP", 2, 2, 2), "cuts": ["a", "b", "é"]}
    shardings = {"*.w": [ap.Replicate(), ap.Shard(-1)], "*.b": P(("tp",))}
    mesh = ap.ProcessMesh([[3, 2], [1, 0]], ["pp", "tp"])
    choice = ap.Choice(mesh, ap.Strategy(pipeline=pipeline, recompute={"enable": False}), shardings)
    choice.save(tmp_path / "choice.json")
    assert ap.Choice.load(tmp_path / "choice.json") == choice


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    (tmp_path / "choice.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert ap.Choice.load(tmp_path / "choice.json") == ap.Choice.load(STORED)


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ('"version": 1', '"version": 3', "in version: This autopar reads up to version 2, not 3"),
        ('"version": 1', '"version": 2', r"in mesh: Expected a list of \[name, value\] pairs"),
        ('"autopar choice"', '"other"', '"format" must be'),
        ('"shardings"', '"shardngs"', "Did you mean 'shardings'"),
        ('"pp": 2', '"pp": "2"', "in mesh: The size of pp must be a positive integer"),
        ('"pp": 2', '"pp": 2, "pp": 4', "'pp' is given twice"),
        ('"pp": 2', '"pp": 1000000000000', "in mesh: The number of devices"),
        ('"recompute"', '"auto"', "in strategy: Unknown section 'auto'"),
        ('"stage": 2', '"stage": 4', "in strategy.sharding: The sharding stage must be"),
        ('"accumulate_steps"', '"steps"', "in strategy.pipeline: Unknown Pipeline field 'steps'"),
        ('"ZBH1"', '["0F0"]', "in strategy.pipeline: The schedule needs"),
        ('[null, "tp"]', '[null, "mp"]', r"in shardings\['params.\*.w'\]: Unknown mesh axis 'mp'"),
        ('[null, "tp"]', '"tp"', r"in shardings.*Expected the axes of each dimension"),
        ('"layers"', '"layers",', "not valid JSON.*line"),
    ],
)
def test_a_wrong_file_names_its_field(old, new, match, tmp_path):
    (tmp_path / "choice.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(ap.StrategyError, match=f"choice.json.*{match}"):
        ap.parallelize(sgd_step, choice=tmp_path / "choice.json")


def test_what_is_given_beside_a_choice_must_agree():
    with pytest.raises(ap.StrategyError, match="accumulate_steps is 2, but in the choice it is 4"):
        ap.parallelize(sgd_step, choice=STORED, strategy={"pipeline": {"accumulate_steps": 2}})
    with pytest.raises(ap.MeshError, match="but the choice is for"):
        ap.parallelize(sgd_step, ap.make_mesh(dp=8), choice=STORED)
    step = ap.parallelize(
        sgd_step, choice=STORED, strategy={"pipeline": {"executor": "single_program"}}
    )
    assert step.plan(*ARGS).executor == "single_program"
