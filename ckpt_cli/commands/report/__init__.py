"""One description of a result, shown in a terminal or saved as Markdown or HTML."""
