"""Print the hardware, the libraries and what precision `auto` chooses, as JSON.

Started as `python machine.py MODEL DEVICE`.
"""

import json
import os
import platform
import sys
from importlib.metadata import version
from importlib.util import find_spec

import torch
from transformers import AutoConfig

from objectives_core.models.hardware import choose_device, choose_precision


def main() -> None:
    config, device = AutoConfig.from_pretrained(sys.argv[1]), choose_device(sys.argv[2])
    chip = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    gpu = f"{torch.cuda.get_device_name(device)}; " if device.type == "cuda" else ""
    names = (name for name in ("torch", "transformers", "peft", "trl") if find_spec(name))
    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    text = f"{gpu}{chip}, {os.cpu_count()} cores; {libraries}"
    print(json.dumps({"text": text, "auto": choose_precision("auto", device, config)}))


if __name__ == "__main__":
    main()
