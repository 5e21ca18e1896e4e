"""`Restorer` resumes whatever it agreed to save, or refuses the model before training starts."""

import pathlib

import pytest
import torch
from torch import nn

from ckpt_cli import CkptError, Restorer
from ckpt_cli.core.runs import in_progress
from support import training_runs as runs
from support.cli import ckpt
from support.corpus import edit
from support.ranks import run_ranks
from support.small_models import Stateful
from support.unusual_models import MODELS, Model, Remembering, holding

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(in_progress, "LOOKS_APART_S", 0)


def start(folder, make, seed=0, **options):
    torch.manual_seed(seed)
    model = make()
    optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)
    return model, optimizer, Restorer(folder, model, optimizer, every=2, **options)


def train(model, optimizer, restorer, until):
    losses = []
    while restorer.global_step < until:
        loss = model(torch.randn(3, 4)).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        restorer.step()
    return losses


def values(value):
    if isinstance(value, dict | tuple):
        return [values(each) for each in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        return value.dtype, (value.dequantize() if value.is_quantized else value.to_dense()).tolist()
    return str(value)


@pytest.mark.parametrize("kind", MODELS)
def test_two_restarts_give_the_run_that_was_never_stopped(tmp_path, kind, caplog):
    whole = start(tmp_path / "whole", MODELS[kind])
    wanted, losses = train(*whole, 6), []
    for seed, until in enumerate((2, 4, 6)):
        run = start(tmp_path / "run", MODELS[kind], seed)
        losses += train(*run, until)
    assert (losses, values(run[0].state_dict())) == (wanted, values(whole[0].state_dict()))
    assert caplog.text == ""
    found = ckpt("restore", tmp_path / "run", "--json").expect(0).json
    assert (found["level"], found["global_steps"], found["skipped"]) == ("full", 6, [])


@pytest.mark.parametrize("kind", MODELS)
def test_a_new_head_is_noticed_and_the_body_still_loads(tmp_path, kind):
    old = start(tmp_path, MODELS[kind])
    train(*old, 2)
    with pytest.raises(CkptError, match="only at level `partial`"):
        start(tmp_path, lambda: MODELS[kind](3), 1)
    model, optimizer, restorer = start(tmp_path, lambda: MODELS[kind](3), 1, at_least="partial")
    bodies = [
        values({name: value for name, value in each.state_dict().items() if "body" in name and "quant" not in name})
        for each in (old[0], model)
    ]
    assert bodies[0] == bodies[1] != []
    assert model(torch.ones(3, 4)).shape == (3, 3)
    train(model, optimizer, restorer, 2)


@pytest.mark.parametrize("kind", MODELS)
def test_narrowed_weights_resume_too(tmp_path, kind):
    train(*start(tmp_path, MODELS[kind], dtype="bf16"), 2)
    assert start(tmp_path, MODELS[kind], 1)[2].resumed.level == "full"


def test_observers_resume_from_a_save_that_does_not_record_resized_buffers(tmp_path):
    old = start(tmp_path, MODELS["qat"])
    train(*old, 2)
    edit(tmp_path / "restore.pt", lambda saved: saved.pop("resized_buffers"))
    assert values(start(tmp_path, MODELS["qat"], 1)[0].state_dict()) == values(old[0].state_dict())


def test_a_buffer_that_the_user_resized_is_not_set_back(tmp_path):
    train(*start(tmp_path, Remembering), 2)
    model = Remembering(rows=5)
    before = values(model.state_dict())
    with pytest.raises(CkptError, match="queue"):
        Restorer(tmp_path, model)
    assert values(model.state_dict()) == before


def test_packed_weights_of_another_shape_are_not_loaded(tmp_path):
    def make(inner):
        layers = nn.Sequential(nn.Linear(4, inner), nn.Linear(inner, 4))
        return nn.Sequential(torch.ao.quantization.quantize_dynamic(layers), nn.Linear(4, 4))

    train(*start(tmp_path, lambda: make(5)), 2)
    with pytest.raises(CkptError, match="only at level `partial`"):
        start(tmp_path, lambda: make(6))


@pytest.mark.parametrize(
    ("make", "options", "kind"),
    [
        (lambda: Stateful(pathlib.PurePath("x")), {}, "holds-objects"),
        (lambda: Model().to("meta"), {}, "no-values"),
        (holding(unset=lambda: torch.full((2,), torch.nan)), {}, "non-finite"),
        (holding(mask=lambda: torch.full((2,), -1e9)), {"dtype": "fp16"}, "overflow"),
    ],
)
def test_what_could_never_be_saved_is_refused_at_the_start(tmp_path, make, options, kind):
    with pytest.raises(CkptError) as raised:
        start(tmp_path, make, **options)
    assert (raised.value.kind, list(tmp_path.iterdir())) == (kind, [])


INF, NAN = torch.inf, torch.nan


@pytest.mark.parametrize(
    ("name", "kind", "numbers", "is_saved"),
    [
        ("attention", "buffer", [0, -INF], True),
        ("records", "buffer", [INF, 1], True),
        ("running_var", "buffer", [NAN, 1], False),
        ("transitions", "frozen", [0, -INF], True),
        ("transitions", "trained", [0, -INF], True),
        ("weight", "trained", [0, -INF], False),
        ("gain", "trained", [INF, 1], False),
        ("weight", "packed", [NAN, 1], True),
    ],
)
def test_it_saves_exactly_what_restore_calls_healthy(tmp_path, name, kind, numbers, is_saved):
    def make():
        model = Model()
        if kind == "buffer":
            model.register_buffer(name, torch.zeros(2))
        else:
            model.register_parameter(name, nn.Parameter(torch.zeros(2), requires_grad=kind == "trained"))
        if kind == "packed":  # as bitsandbytes keeps 4-bit codes in a floating dtype
            state = {f"{name}.quant_state.bitsandbytes__nf4": torch.zeros(1, dtype=torch.uint8)}
            model.register_state_dict_post_hook(lambda _, saved, *rest: saved.update(state))
        return model

    model, _, restorer = start(tmp_path, make, dtype="bf16" if kind == "packed" else None)
    restorer.save()
    getattr(model, name).data = torch.tensor(numbers, dtype=torch.float32)
    if is_saved:
        restorer.save()
        assert torch.load(tmp_path / "restore.pt")["model"][name].dtype == torch.float32
        assert str(getattr(start(tmp_path, make)[0], name).tolist()) == str(getattr(model, name).tolist())
    else:
        with pytest.raises(CkptError, match=f"NaN or Inf is in {name}"):
            restorer.save()
        edit(tmp_path / "restore.pt", lambda saved: saved["model"].update({name: getattr(model, name).data}))
    ckpt("restore", tmp_path, "--tag", "restore.pt").expect(0 if is_saved else 2)


def test_a_lazy_model_is_not_saved_before_it_has_weights(tmp_path):
    with pytest.raises(CkptError, match="no weights yet"):
        Restorer(tmp_path, nn.LazyLinear(2)).save()
    assert list(tmp_path.iterdir()) == []


def test_parameters_that_change_in_training_are_saved_with_a_warning(tmp_path, caplog):
    model = Model()
    restorer = Restorer(tmp_path, model, every=1)
    model.head = nn.Linear(4, 9)
    restorer.step()
    restorer.step()
    assert caplog.text.count("have changed (head.weight, head.bias)") == 1
    assert Restorer(tmp_path, Model(9)).global_step == 2


def test_a_run_that_dropped_its_optimizer_goes_on_from_its_newest_save(tmp_path):
    train(*start(tmp_path, Model), 2)
    Restorer(tmp_path, Model(), every=1).step()
    assert Restorer(tmp_path, Model()).global_step == 3


@pytest.mark.parametrize("stage", [2, 3])
def test_an_engine_with_unusual_buffers_resumes_and_knows_its_newest_save(tmp_path, stage):
    for found in run_ranks(runs.restorer_restarts, stage, folder=tmp_path):
        assert [(start, level) for start, level, _ in found] == [(0, None), (2, "full"), (0, "partial"), (2, "full")]
        assert [loaded == saved for *_, (loaded, saved) in found[1::2]] == [True, True]
    found = ckpt("restore", tmp_path / "run", "--json").expect(0).json
    assert (found["path"], found["global_steps"]) == (str(tmp_path / "run" / "deepspeed_restore"), 2)


def test_an_engine_that_would_lose_state_is_refused_at_the_start(tmp_path):
    (found,) = run_ranks(runs.restorer_refusals, world_size=1, folder=tmp_path)
    assert found == {
        "left out": "missing-weights",
        "int8": "quantized",
        "no optimizer": "below-level",
        "another optimizer": "usage",
    }
