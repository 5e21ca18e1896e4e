"""Runs the Python examples of one page of the manual, in this process or on a rank."""


def run_examples(page, examples):
    names = {"__name__": "__main__"}
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"example {number} of {page}", "exec"), names)
