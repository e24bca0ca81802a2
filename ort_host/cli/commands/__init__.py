"""One module for each command. `new_provider.py` is `ort-host new-provider`, and names its click command `command`."""
