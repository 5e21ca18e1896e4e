"""By default a refusal publishes nothing, and only its own name passes it."""

from pathlib import Path

import pytest
import torch

import ckpt_cli
from ckpt_cli.core.kinds import REFUSALS
from support import corpus
from support.refusals import SITUATIONS, Job, Load


@pytest.mark.parametrize("kind", sorted(REFUSALS))
def test_refusal(kind):
    job, others = SITUATIONS[kind](), sorted(REFUSALS - {kind})
    (check_load if isinstance(job, Load) else check_job)(job, kind, others)


def check_job(job, kind, others):
    before = corpus.snapshot(Path())
    result = job.run().expect(2)
    assert set(result.kinds("error")) == {kind}
    assert f"--accept {kind}" in result.json["error"]["hint"]
    for options in ({}, {"accept": others}):
        with pytest.raises(ckpt_cli.RefusedError) as raised:
            job.call(**options)
        assert raised.value.kind == kind
    assert corpus.snapshot(Path()) == before

    assert kind in job.run("--accept", kind).expect(0).kinds("warnings")
    published = corpus.snapshot(Path())
    assert published.keys() > before.keys()
    assert job.run("--force").expect(2).json["error"]["kind"] == kind
    assert corpus.snapshot(Path()) == published
    assert kind in [each.kind for each in job.call(accept=kind, force=True).warnings]


def check_load(load, kind, others):
    before = {name: each.clone() for name, each in load.model.named_parameters()}
    for accepted in ((), others):
        with pytest.raises(ckpt_cli.RefusedError) as raised:
            ckpt_cli.load_into(load.model, load.source, accept=accepted)
        assert raised.value.kind == kind
        corpus.assert_same_bits(dict(load.model.named_parameters()), before)
    with pytest.warns(UserWarning, match="."):
        ckpt_cli.load_into(load.model, load.source, accept=kind)
    assert not any(torch.equal(each, before[name]) for name, each in load.model.named_parameters() if each.dim() == 2)


@pytest.mark.parametrize("typed", ["Non-Finite", "non_finite", "overflow, non-finite"])
def test_a_kind_as_people_type_it(typed):
    assert SITUATIONS["non-finite"]().run("--accept", typed).expect(0).kinds("warnings") == ["non-finite"]


@pytest.mark.parametrize("typed", ["all", "crc-mismatch", "weights-only", ""])
def test_only_a_refusal_can_be_accepted(typed):
    job = Job(corpus.source("z2-fp32-w1"))
    assert job.run("--accept", typed).expect(2).kinds("error") == ["usage"]


def test_strict_leaves_an_accepted_refusal_accepted():
    job = SITUATIONS["overflow"]()
    assert job.run("--strict").expect(1).json["error"]["kind"] == "strict"
    job.run("--strict", "--accept", "overflow").expect(0)
