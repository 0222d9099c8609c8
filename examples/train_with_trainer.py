"""Fine-tune distilgpt2 with the Hugging Face Trainer. The script knows nothing of stepstats:

stepstats record -o runs/trainer examples/train_with_trainer.py
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

if "--tiny" in sys.argv:  # The same layers, small and with nothing to download.
    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=1000)
    model = AutoModelForCausalLM.from_config(config)
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

examples = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (32, 128))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, max_steps=8, per_device_train_batch_size=4, save_strategy="no", disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=examples).train()
