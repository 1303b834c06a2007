import copy
import dataclasses
import pickle

import pytest

import autopar as ap
from autopar.options.sections import given_fields


def test_dicts_and_letter_case_give_the_same_frozen_record():
    strategy = ap.Strategy(pipeline={"schedule_mode": "fthenb", "accumulate_steps": 2})
    same = ap.Strategy(pipeline=ap.Pipeline(schedule_mode="FThenB", accumulate_steps=2))
    assert strategy == same == copy.deepcopy(same) and hash(strategy) == hash(same)
    with pytest.raises(dataclasses.FrozenInstanceError):
        strategy.pipeline.accumulate_steps = 3


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"accumulate_step": 2}, "Did you mean 'accumulate_steps'"),
        ({"n_microbatches": 2}, "counted by Pipeline.accumulate_steps"),
        ({"schedule_mode": "1F2B"}, "Did you mean '1F1B'"),
        ({"accumulate_steps": 0}, "accumulate_steps must be a positive integer, but is 0"),
        ({"micro_batch_size": 2.0}, "micro_batch_size must be a positive integer"),
        ({"enable": "no"}, "enable must be True, False or None"),
        ({"vpp_degree": 2}, 'interleaved form is schedule_mode="VPP"'),
        ({"schedule_mode": "ZBVPP"}, "needs vpp_degree=2"),
        ({"vpp_seg_method": "Block("}, "not a regular expression"),
        ({"vpp_seg_method": "Block", "cuts": ["Block_1"]}, "Give just one"),
        ({"cuts": [4]}, "cuts must be struct names"),
        ({"exact": None}, "exact must be True or False"),
        ({"schedule_mode": ap.make_schedule("VPP", 2, 4), "accumulate_steps": 2}, "is for 4"),
    ],
)
def test_bad_fields(fields, match):
    with pytest.raises(ap.StrategyError, match=match):
        ap.Pipeline(**fields)


def test_a_field_counts_as_given_at_its_default_unless_it_was_merely_copied():
    assert "stage" in given_fields(ap.Sharding(enable=True, stage=3))
    assert "stage" not in given_fields(dataclasses.replace(ap.Sharding(), enable=False))


def test_a_copy_keeps_what_was_given_and_shows_no_more_fields():
    copy = dataclasses.replace(ap.Pipeline(accumulate_steps=1), exact=False)
    assert given_fields(copy) == given_fields(pickle.loads(pickle.dumps(copy)))
    assert given_fields(copy) == {"accumulate_steps", "exact"}
    assert ap.Pipeline(**dataclasses.asdict(copy)) == copy and "_given" not in repr(copy)


def test_a_users_subclass_may_check_its_own_fields():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Named(ap.Pipeline):
        name: str = ""

        def __post_init__(self):
            super().__post_init__()
            object.__setattr__(self, "name", self.name or self.schedule_mode)

    assert dataclasses.replace(Named(schedule_mode="zbh1"), exact=False).name == "ZBH1"


def test_a_field_outside_its_section_is_pointed_there():
    with pytest.raises(ap.StrategyError, match=r"\{'pipeline': \{'accumulate_steps'"):
        ap.Strategy(accumulate_steps=2)
