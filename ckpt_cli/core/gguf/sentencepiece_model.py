"""SentencePiece's `tokenizer.model`: the few fields of its protocol buffer that decide ids."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from ckpt_cli.core.gguf.vocabulary import SPACE, Vocabulary, unknown_tokenizer
from ckpt_cli.core.io.location import Location

# Field numbers of sentencepiece_model.proto. GGUF numbers its token types as that file does.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BPE = 3, 24, 2
_NAMED = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2)}
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVES_SPACES = 2, 3, 4
_FIXED_NBYTES = {1: 8, 5: 4}


def read_sentencepiece_model(location: Location) -> Vocabulary:
    vocabulary = Vocabulary(location, {})
    specs: dict[int, dict[int, Any]] = {_TRAINER: {}, _NORMALIZER: {}}
    for number, message in _fields(location.read_whole()):
        if number == _PIECE:
            piece, index = dict(_fields(message)), len(vocabulary.pieces)
            text, kind = piece[_TEXT].decode(), TokenType(piece.get(_TYPE, TokenType.NORMAL))
            # llama.cpp looks for a user-defined piece before it escapes spaces, and SentencePiece after.
            vocabulary.pieces[index] = text = text.replace(SPACE, " ") if kind == TokenType.USER_DEFINED else text
            vocabulary.scores[text] = struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0]
            vocabulary.types[index] = kind
        elif number in specs:
            specs[number].update(_fields(message))
    trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
    if trainer.get(_MODEL_TYPE) != _BPE:
        raise unknown_tokenizer(location, "its model is not BPE")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_REMOVES_SPACES, 1) or trainer.get(_SPACE_AS_SUFFIX):
        raise unknown_tokenizer(location, "it normalizes characters or spaces")
    vocabulary.space_prefix = "always" if normalizer.get(_DUMMY_PREFIX, 1) else "never"
    ids = {name: trainer.get(*field) for name, field in _NAMED.items()}
    vocabulary.named = {name: index for name, index in ids.items() if index in vocabulary.pieces}
    return vocabulary


def _fields(raw: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    position = 0
    while position < len(raw):
        tag, position = _varint(raw, position)
        if tag & 7 == 0:
            value, position = _varint(raw, position)
            yield tag >> 3, value
            continue
        nbytes, position = _varint(raw, position) if tag & 7 == 2 else (_FIXED_NBYTES[tag & 7], position)
        if position + nbytes > len(raw):
            raise ValueError("a field runs past the end")
        yield tag >> 3, raw[position : position + nbytes]
        position += nbytes


def _varint(raw: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(raw[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number does not end")
