"""Small real models, and searches of what was written for what must not be there."""

import json

import tokenizers
import torch
import transformers

PRIVATE = "dummy-private-value"
WORDS = ["<unk>", "<bot>", "password", "token", "hello", "world"]


def llama(seed=0, layers=1):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes)).eval()


def tokenizer(template="run: {{ messages[0].content }}", **settings):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **settings)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def holding(text, place):
    return [path.name for path in (place, *place.rglob("*")) if path.is_file() and text.encode() in path.read_bytes()]
