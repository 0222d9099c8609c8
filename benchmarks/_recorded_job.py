"""`_recorded_job.py WORK WATCHER KEPT AFTER`: a training job that prints what its steps took.

It runs two steps of warm-up, KEPT steps, and AFTER more. With the WATCHER "profiler", the kept
steps are under a plain torch.profiler, which then exports them.
"""

import json
import resource
import sys
import tempfile
import time

import torch

WARM_UP = 2
work, watcher, kept, after = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
torch.set_num_threads(1)
torch.manual_seed(0)

if work == "distilgpt2":
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (4, 128))

    def loss():
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

elif work.startswith("depth"):
    sys.setrecursionlimit(100_000)
    model = torch.nn.Identity()
    for _ in range(int(work.removeprefix("depth"))):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), model)

    def loss():
        return model(torch.ones(2)).sum()

else:
    model, one = torch.nn.Linear(4, 4), torch.ones(4)
    live = [torch.ones(4) for _ in range(200_000 * (work == "live-tensors"))]

    def loss():
        x = one
        for _ in range(100_000 * (work == "small-ops")):
            x = x + one
        return model(x).sum()


# The made-up jobs never wait, so processor time says the same with less noise from other work.
now_s = time.perf_counter if work == "distilgpt2" else time.process_time
times_s, updated_s = [now_s()], []
optimizer = torch.optim.AdamW(model.parameters())
# Whoever watches saves only after this, so a step's own time and the saving can be told apart.
optimizer.register_step_post_hook(lambda *_: updated_s.append(now_s()))
times_s.append(now_s())
for number in range(WARM_UP + kept + after):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
    if watcher == "profiler" and number == WARM_UP - 1:
        profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
        profile.start()
    if watcher == "profiler" and number == WARM_UP + kept - 1:
        profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
    times_s.append(now_s())

last = WARM_UP + kept - 1
steps_s = [end - start for start, end in zip(times_s[1:], updated_s, strict=False)]
pauses_s = [end - start for start, end in zip(updated_s, times_s[2:], strict=True)]
figures = {
    "kept_s": steps_s[WARM_UP : last + 1],
    "after_s": steps_s[last + 1 :],
    "pauses_s": pauses_s,
    "saving_s": pauses_s[last],
    "whole_s": times_s[-1] - times_s[1],
    "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
}
print(json.dumps(figures))
