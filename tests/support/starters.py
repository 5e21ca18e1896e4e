"""Does what a user does with the rules file that a refusal prints."""

import json
import re


def printed(result):
    """The lines below the hint, as they stand in the terminal."""
    return result.err.partition("--tp-rules.\n")[2]


def blanks(starter):
    return re.findall(r'^ *"(.*)": TODO', starter, re.MULTILINE)


def completed(starter, answers):
    """`answers` gives a rule for each layer name. Lines that the files settled stay as they are."""

    def answered(match):
        (rule,) = (rule for layer, rule in answers.items() if f".{layer}." in f".{match[2]}.")
        return f'{match[1]}"{match[2]}": {json.dumps(rule)}'

    return re.sub(r'^( *)"(.*)": TODO', answered, starter, flags=re.MULTILINE)
