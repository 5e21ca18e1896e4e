"""One renderer a medium: each draws any document."""
