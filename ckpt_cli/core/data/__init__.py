"""Where the elements of a tensor lie, as a description that reads nothing until asked."""
