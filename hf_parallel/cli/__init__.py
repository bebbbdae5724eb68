"""The commands, and the runner of unedited scripts. They import torch only once their flags are read."""
