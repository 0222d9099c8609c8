"""Databases in the layout that NVIDIA documents for Nsight Systems' export. No GPU made them."""

import sqlite3
from collections import defaultdict
from contextlib import closing

_MACHINE = 1 << 48
_ACTIVITY = "CUPTI_ACTIVITY_KIND_"


class Export:
    def __init__(self, origin_ns=None):
        self.tables = defaultdict(list)
        self._ids = {}
        self.string("")
        for number, label in enumerate(["Pageable", "Pinned", "Device"]):
            self.add("ENUM_CUDA_MEM_KIND", id=number, label=label)
        if origin_ns:
            self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=origin_ns)

    def add(self, table, **row):
        self.tables[table].append(row)

    def string(self, text):
        if text not in self._ids:
            self._ids[text] = len(self._ids)
            self.add("StringIds", id=self._ids[text], value=text)
        return self._ids[text]

    def save(self, path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA page_size = 512")
            database.execute("PRAGMA synchronous = OFF")
            for table, rows in self.tables.items():
                names = list(dict.fromkeys(name for row in rows for name in row))
                columns = ", ".join(f'"{name}"' for name in names)
                database.execute(f"CREATE TABLE {table} ({columns})")
                database.executemany(
                    f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})",
                    [[row.get(name) for name in names] for row in rows],
                )
        return path


class Process:
    """Each process numbers its own calls, so the numbers of two processes collide."""

    def __init__(self, export, pid, device=0):
        self.export, self.pid, self.device, self.calls = export, pid, device, 100

    def thread(self, number=0):
        return _MACHINE + (self.pid << 24) + self.pid + number

    def range(self, text, start, end, thread=0, registered=False):
        name = {"textId": self.export.string(text)} if registered else {"text": text}
        place = {"start": start, "end": end, "globalTid": self.thread(thread)}
        self.export.add("NVTX_EVENTS", eventType=59, **place, **name)

    def call(self, name, start, length=2_000, thread=0):
        self.calls += 1
        self.export.add(
            _ACTIVITY + "RUNTIME",
            start=start,
            end=start + length,
            globalTid=self.thread(thread),
            correlationId=self.calls,
            nameId=self.export.string(f"{name}_v7000"),
        )
        return self.calls

    def on_device(self, table, call, start, length, stream=7, **fields):
        self.export.add(
            _ACTIVITY + table,
            start=start,
            end=start + length,
            globalPid=_MACHINE + (self.pid << 24),
            **{"deviceId": self.device, "streamId": stream, "correlationId": call, **fields},
        )

    def kernel(self, name, launched, start, length, thread=0, **fields):
        call = self.call("cudaLaunchKernel", launched, thread=thread)
        self.on_device(
            "KERNEL", call, start, length, demangledName=self.export.string(name), **fields
        )

    def copy(self, launched, start, length, size, pinned=True, **fields):
        kinds = {"copyKind": 1, "srcKind": int(pinned), "dstKind": 2}
        call = self.call("cudaMemcpyAsync", launched)
        self.on_device("MEMCPY", call, start, length, bytes=size, **kinds, **fields)


def train(process, start, period, kernel_ns, names):
    """A step for each name, or for None an unmarked one. A step has a copy, a memset, and a kernel
    for each of three phases. They all take `kernel_ns`, and the last runs after its step's end."""
    for name in names:
        at = [start + period * tenth // 10 for tenth in range(12)]
        if name:
            process.range(name, at[0], at[9])
        process.copy(at[0] + 10, at[1], kernel_ns, size=4096)
        process.on_device(
            "MEMSET", process.call("cudaMemsetAsync", at[1]), at[2], kernel_ns, bytes=4
        )
        process.range("forward", at[2], at[3], registered=True)
        process.kernel("sm90_xmma_gemm_f16f16", at[2] + 10, at[3], kernel_ns)
        process.range("backward", at[4], at[6])
        process.kernel("flash_bwd_kernel", at[5], at[6], kernel_ns, thread=1)
        process.range("optimizer.step", at[7], at[8])
        process.kernel("multi_tensor_apply_kernel", at[7] + 10, at[10], kernel_ns)
        start += period
