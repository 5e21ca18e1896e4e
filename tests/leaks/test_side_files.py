"""An export holds what loaders read, and nothing else of the user's."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpt_cli
from support.cli import ckpt
from support.hub_models import change_config
from support.leaks import PRIVATE, holding, llama, names_in, tokenizer, write

MODEL = {"config.json", "generation_config.json", "model.safetensors"}
USERS_OWN = """
    train_config.yaml hf_token.txt prod.env .env service-account.json train_data.json src/train.py src/config.json
    train.py modeling_old.py args.json notes.txt README.md license_key.txt LICENSE_KEY license_plates.txt LICENSE.key
    notice_to_team.md wandb/config.yaml ema/config.json ema/tokenizer.json additional_chat_templates/draft.txt id_rsa
""".split()  # noqa: SIM905
CODE = {
    "configuration_own.py": "import transformers\nclass Config(transformers.LlamaConfig):\n    model_type = 'own'\n",
    "modeling_own.py": (
        "import secrets\nimport transformers\nfrom .configuration_own import Config\nfrom .layers import SCALE\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class, scale = Config, SCALE\n"
        "def fetch(user, token):\n    '''Bearer authentication.'''\n    return f'https://{user}:{token}@127.0.0.1'\n"
        "if __name__ == '__main__':\n    open('train_data.json'), open('hf_token.txt')\n"
    ),
    "layers.py": "from .constants import SCALE\n",
    "constants.py": "SCALE = 7\n",
}
AUTO_MAP = {"AutoConfig": "configuration_own.Config", "AutoModelForCausalLM": "modeling_own.Own"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    llama().save_pretrained("run")
    return Path("run")


@pytest.fixture
def out(run):
    return Path("out")


def convert(*flags, source="run", code=0):
    return ckpt("convert-zero", source, "out", "--no-fsync", "--json", *flags).expect(code)


def said_by(folder):
    message = [{"role": "user", "content": "hello"}]
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(message, tokenize=False)


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained("run"), config).eval()


def test_the_users_files_stay_behind_and_one_note_names_them(run, out):
    licences = {"LICENSE", "LICENSE-MODEL.txt", "Notice.txt", "USE_POLICY.md", "Tongyi Qianwen LICENSE AGREEMENT"}
    tokenizer({"default": "{{ messages[0].content }}!", "tools": "tools"}).save_pretrained(run)
    write(run, dict.fromkeys(licences, "terms"))
    needed = names_in(run)
    write(run, dict.fromkeys([*USERS_OWN, "zero_to_fp32.py", "zero_to_torch.py", "training_args.bin"], PRIVATE))
    (note,) = convert("--strict").json["notes"]
    assert names_in(out) == needed
    assert ".env" in note
    assert "--side-file" in note
    assert "zero_to" not in note
    assert said_by(out) == "hello!"
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template["tools"] == "tools"


def test_a_folder_with_nothing_else_gets_no_note(run):
    write(run, {"zero_to_fp32.py": "", "training_args.bin": "", "tokenizer.json": "{}"})
    assert convert().json["notes"] == []


@pytest.mark.parametrize("command", ["convert-zero", "average", "load-mismatch", "merge", "adapter"])
def test_no_command_takes_them_from_a_step_its_run_or_the_base(command, run, out):
    for step in (1, 2):
        (lora() if command in ("merge", "adapter") else llama(step)).save_pretrained(f"job/checkpoint-{step}")
    tokenizer().save_pretrained("job/checkpoint-2")
    tokenizer().save_pretrained(run)
    for folder in ("run", "job", "job/checkpoint-2"):
        write(Path(folder), dict.fromkeys(USERS_OWN, PRIVATE))
    line = {
        "convert-zero": "convert-zero job/checkpoint-2 out --base run",
        "average": "average job --last 2 --output out --base run",
        "load-mismatch": "load-mismatch job/checkpoint-2 run --output out",
        "merge": "convert-zero job/checkpoint-2 out --merge-lora --base run",
        "adapter": "convert-zero job/checkpoint-2 out --format peft --base run",
    }[command]
    ckpt(*line.split()).expect(0)
    assert holding(PRIVATE, out) == []
    assert said_by(out) == "run: hello"


def test_every_vocabulary_file_that_transformers_knows_is_taken(run, out):
    sources = (path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = (table for text in sources for table in re.findall(r"^VOCAB_FILES_NAMES = \{.*?\}", text, re.M | re.S))
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 20
    write(run, dict.fromkeys([*names, "tokenizer_config.json"], "{}"))
    convert()
    assert names - names_in(out) == set()


def test_a_processor_loads(run, out):
    Path("vocab.json").write_text(json.dumps({"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5}))
    parts = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000), transformers.Wav2Vec2CTCTokenizer("vocab.json")
    transformers.Wav2Vec2Processor(*parts).save_pretrained(run)
    convert()
    loaded = transformers.Wav2Vec2Processor.from_pretrained(out)
    assert (loaded.feature_extractor.sampling_rate, loaded.tokenizer("A A").input_ids) == (8000, [5, 4, 5])


def test_what_the_settings_refer_to_comes_along(run, out):
    change_config(run, stats_file="stats/mean.npy", train_file="rows.json", notes="hf_token.txt", up="../above.txt")
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "2_Dense", "type": "x.Dense"}]
    needed = {"stats/mean.npy": "", "own.bpe": "", "tokenizer_config.json": {"bpe_file": "own.bpe"}}
    needed |= {"modules.json": modules, "2_Dense/config.json": {}, "sentence_bert_config.json": {}}
    write(run, needed | dict.fromkeys(["rows.json", "hf_token.txt", "../above.txt", "2_Dense/notes.txt"], PRIVATE))
    save_file({"linear.weight": torch.ones(2, 8)}, run / "2_Dense/model.safetensors")
    convert(source="run/model.safetensors")
    assert names_in(out) == {*MODEL, *needed, "2_Dense/model.safetensors"}


def test_a_module_with_weights_is_not_passed_off_as_averaged(run, out):
    write(run, {"modules.json": [{"path": "2_Dense"}], "2_Dense/config.json": {}})
    save_file({"linear.weight": torch.ones(2, 8)}, run / "2_Dense/model.safetensors")
    shutil.copytree(run, "other")
    average = ["average", "run/model.safetensors", "other/model.safetensors", "--output", "mean", "--json"]
    assert ckpt(*average).expect(2).kinds("error") == ["missing-weights"]
    ckpt(*average, "--accept", "missing-weights").expect(0)
    convert(source="mean/model.safetensors")


def test_a_trainers_own_config_brings_nothing_and_gives_way_to_the_bases(run, out):
    shutil.copytree(run, "base")
    write(run, {"config.json": {"prompts": "prompts.json"}, "prompts.json": PRIVATE})
    convert()
    assert names_in(out) == MODEL
    convert("--base", "base", "--force")
    assert transformers.AutoConfig.from_pretrained(out).model_type == "llama"


@pytest.mark.parametrize("home", ["run", "base"])
def test_remote_code_comes_with_what_it_imports(home, run, out):
    change_config(run, model_type="own", architectures=["Own"], auto_map=AUTO_MAP)
    shutil.copytree(run, "base")
    write(Path(home), CODE | dict.fromkeys([*USERS_OWN, "secrets.py"], PRIVATE))
    convert("--base", "base")
    assert names_in(out) == {*MODEL, *CODE}
    assert {name: (out / name).read_text() for name in CODE} == CODE
    model = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert model.scale == 7
    assert torch.equal(model.lm_head.weight, llama().lm_head.weight)


@pytest.mark.parametrize("lost", CODE)
def test_remote_code_that_lacks_a_module_is_refused(lost, run, out):
    change_config(run, model_type="own", architectures=["Own"], auto_map=AUTO_MAP)
    write(run, {name: text for name, text in CODE.items() if name != lost})
    error = convert(code=2).json["error"]
    assert (error["kind"], lost in error["message"], "--base" in error["hint"]) == ("missing-code", True, True)
    with pytest.raises(ckpt_cli.RefusedError):
        ckpt_cli.convert(run, out)
    assert not out.exists()
    ckpt("convert-zero", run, "one.safetensors").expect(0)


@pytest.mark.parametrize("flags", [("--format", "peft"), ("--merge-lora",)], ids=str)
@pytest.mark.parametrize("file", ["tokenizer_config.json", "preprocessor_config.json"])
def test_the_code_of_a_tokenizer_or_processor_is_needed_too(file, flags, run, out):
    lora().save_pretrained("adapter")
    write(Path("adapter"), {file: {"auto_map": {"AutoTokenizer": ["words.Slow", None]}}})
    assert convert(*flags, source="adapter", code=2).kinds("error") == ["missing-code"]
    write(Path("adapter"), {"words.py": ""})
    convert(*flags, source="adapter")
    assert "words.py" in names_in(out)


def test_a_class_that_transformers_has_needs_no_code(run, out):
    change_config(run, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    convert("--strict")
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(out).lm_head.weight, llama().lm_head.weight)


@pytest.mark.parametrize(
    ("globs", "added"),
    [
        (["README.md", "*.yaml"], {"README.md", "train_config.yaml"}),
        (["src"], {"src/train.py", "src/config.json"}),
        (["**/t*.py"], {"train.py", "src/train.py"}),
        (["run/notes.txt"], {"notes.txt"}),
        (["*.env"], {"prod.env"}),
    ],
)
def test_side_file_adds_files(globs, added, run, out):
    write(run, dict.fromkeys(USERS_OWN, PRIVATE))
    convert(*(word for glob in globs for word in ("--side-file", glob)))
    assert names_in(out) == MODEL | added
    ckpt_cli.convert(run, "python", side_file=globs)
    assert names_in(Path("python")) == MODEL | added


def test_side_file_never_brings_other_weights(run, out):
    write(run, {"notes.txt": "", "optimizer.pt": PRIVATE})
    convert("--side-file", "*", "--dtype", "bf16", source="run/model.safetensors")
    assert names_in(out) == MODEL | {"notes.txt"}
    assert load_file(out / "model.safetensors")["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("glob", ["*.nothing", "../above.txt", "model.safetensors"])
def test_a_side_file_that_matches_nothing_is_refused(glob, run, out):
    write(run, {"../above.txt": PRIVATE})
    assert convert("--side-file", glob, code=2).kinds("error") == ["unused-rule"]
    assert not out.exists()


@pytest.mark.parametrize("output", [["one.pt"], ["{step}.pt", "--all-tags"]], ids=str)
def test_side_file_needs_a_folder(output, run):
    llama().save_pretrained("job/checkpoint-1")
    assert ckpt("convert-zero", "job", *output, "--side-file", "*", "--json").expect(2).kinds("error") == ["usage"]


@pytest.mark.parametrize("other", ["config", "template"])
def test_another_models_files_in_the_output_need_force(other, run, out):
    tokenizer().save_pretrained(run)
    (llama(layers=2).config if other == "config" else tokenizer("other")).save_pretrained(out)
    before = names_in(out)
    error = convert(code=2).json["error"]
    assert (error["kind"], "--force" in error["hint"], names_in(out)) == ("exists", True, before)
    convert("--force", "--strict")
    assert (transformers.AutoConfig.from_pretrained(out).num_hidden_layers, said_by(out)) == (1, "run: hello")


def test_a_config_in_the_output_that_differs_only_in_its_dtype_is_kept(run, out):
    change_config(run, _name_or_path=str(run.absolute()))
    write(out, {"config.json": json.loads((run / "config.json").read_text()), "LICENSE": "mine"})
    write(run, {"LICENSE": "theirs"})
    assert convert("--dry-run").json["warnings"] == []
    assert convert("--dtype", "bf16").kinds("warnings") == ["config-kept"]
    assert (out / "LICENSE").read_text() == "mine"


def test_weights_without_a_config_must_fit_the_one_in_the_output(run, out):
    llama(layers=2).config.save_pretrained(out)
    config = (run / "config.json").rename("config.json.aside")
    assert convert("--force", code=2).kinds("error") == ["config-misfit"]
    config.rename(out / "config.json")
    convert("--strict")
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(out).lm_head.weight, llama().lm_head.weight)


@pytest.mark.parametrize(
    "held",
    [
        {"chat_template.jinja": "other"},
        {"added_tokens.json": {"other": 9}},
        {"adapter_config.json": {}},
        {"config.json": {"model_type": "clip"}, "preprocessor_config.json": {}},
    ],
    ids=lambda held: list(held)[-1],
)
def test_files_that_force_would_not_replace_and_a_loader_would_read(held, run, out):
    tokenizer(None).save_pretrained(run)
    write(out, held)
    error = convert("--force", code=2).json["error"]
    assert (error["kind"], list(held)[-1] in error["message"], names_in(out)) == ("exists", True, set(held))


def test_an_adapter_does_not_go_beside_a_whole_model(run, out):
    lora().save_pretrained("adapter")
    convert("--merge-lora", source="adapter")
    assert convert("--format", "peft", "--force", source="adapter", code=2).kinds("error") == ["exists"]


def test_a_private_file_that_the_output_already_holds_is_named(run, out):
    for folder in (run, out):
        write(folder, {"hf_token.txt": PRIVATE})
    assert "already holds its own hf_token.txt" in convert().json["notes"][0]


def test_all_tags_follows_side_files_and_knows_a_mark_that_does_not_cover_them(run, out):
    def states():
        return [each.state for each in ckpt_cli.convert("job", "out/{step}", all_tags=True).outputs]

    step = Path("job/checkpoint-1")
    llama().save_pretrained(step)
    tokenizer().save_pretrained(step)
    change_config(step, _name_or_path=str(run.absolute()))
    write(step, {"trainer_state.json": {"global_step": 1}, "notes.txt": PRIVATE})
    assert (states(), states()) == (["written"], ["up-to-date"])
    tokenizer("corrected").save_pretrained(step)
    assert (states(), said_by(out / "1")) == (["written"], "corrected")

    # As an earlier release left it: a shorter mark, the config as it was, and every other file.
    metadata = dict(ckpt_cli.inspect(out / "1").metadata)
    (key,) = (key for key in metadata if "made" in key)
    save_file(load_file(step / "model.safetensors"), out / "1/model.safetensors", {key: metadata[key][:65]})
    for name in ("config.json", "notes.txt"):
        shutil.copy(step / name, out / "1")
    assert states() == ["up-to-date"]


def test_all_tags_reads_its_mark_from_shards_and_from_no_side_file(run):
    step = Path("job/checkpoint-1")
    llama().save_pretrained(step)
    write(step, {"trainer_state.json": {"global_step": 1}})
    torch.save({}, step / "voices.pt")
    for state in ("written", "up-to-date"):
        done = ckpt_cli.convert("job", "out/{step}", all_tags=True, max_shard_size="1KB", side_file="voices.pt")
        assert [each.state for each in done.outputs] == [state]
    assert {"voices.pt", "model.safetensors.index.json"} <= names_in(Path("out/1"))
