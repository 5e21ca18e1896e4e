"""One file to objects and back: inert pickles, torch files and safetensors."""
