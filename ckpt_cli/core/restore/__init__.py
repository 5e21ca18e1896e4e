"""Finding the best state that a crashed run can resume from, and making the resume work."""
