"""Works out which keys of one state dict are which keys of another."""
