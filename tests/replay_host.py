"""Replays a saved executable through WebGPU, with nothing of d4r. It is for models that read no `values`.

python replay_host.py EXECUTABLE.zip ARRAYS.npz RESULTS.npz

The arrays are the inputs, and outputs to fill, by the executable's names.
"""

import json
import sys
import zipfile

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import extras

extras.set_instance_extras(backends=["Primary"])
archive = zipfile.ZipFile(sys.argv[1])
executable = json.loads(archive.read("executable.json"))
arrays = dict(np.load(sys.argv[2]))
arrays |= {each["name"]: np.empty(each["shape"], each["element"]) for each in executable["boundaries"]}
adapter = wgpu.gpu.enumerate_adapters_sync()[0]
device = adapter.request_device_sync(required_limits=adapter.limits)
buffers = [
    device.create_buffer(size=each["size"], usage="STORAGE|COPY_SRC|COPY_DST")
    for each in executable["buffers"]
]
roles = {each["role"]: number for number, each in enumerate(executable["buffers"])}


def load(shader):
    types = ["storage" if each["writable"] else "read-only-storage" for each in shader["buffers"]]
    entries = [
        {"binding": at, "visibility": "COMPUTE", "buffer": {"type": each}} for at, each in enumerate(types)
    ]
    layout = device.create_bind_group_layout(entries=entries)
    module = device.create_shader_module(code=archive.read(shader["code"]).decode())
    return layout, device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": module, "entry_point": "main"},
    )


def run(dispatches):
    encoder = device.create_command_encoder()
    for dispatch in dispatches:
        layout, pipeline = programs[dispatch["shader"]]
        entries = [
            {"binding": at, "resource": each | {"buffer": buffers[each["buffer"]]}}
            for at, each in enumerate(dispatch["bindings"])
        ]
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
        compute.dispatch_workgroups(*dispatch["grid"])
        compute.end()
    device.queue.submit([encoder.finish()])


def write(number, content):
    device.queue.write_buffer(buffers[number], 0, content + bytes(-len(content) % 4))


def read(port):
    content = device.queue.read_buffer(buffers[port["buffer"]])
    return np.ndarray(port["shape"], port["element"], content, port["offset"])


def region(array, start, size):
    return array[start[1] : start[1] + size[1], start[0] : start[0] + size[0]]


programs = [load(each) for each in executable["shaders"]]
for number, each in enumerate(executable["buffers"]):
    if each["content"]:
        write(number, archive.read(each["content"]))
run(executable["setup"])
for port in executable["inputs"]:
    write(port["buffer"], arrays[port["name"]].tobytes())
for segment in executable["segments"]:
    for tile in segment["tiles"] or [{"sizes": None, "origins": [], "crops": []}]:
        if tile["sizes"]:
            write(roles["tile"], archive.read(tile["sizes"]))
        for port, origin in zip(segment["uploads"], tile["origins"], strict=True):
            write(port["buffer"], region(arrays[port["name"]], origin, port["shape"][1::-1]).tobytes())
        for batch in segment["batches"]:
            run(batch)
        for port, crop in zip(segment["downloads"], tile["crops"], strict=True):
            kept = region(read(port), crop["start"], crop["size"])
            region(arrays[port["name"]], crop["destination"], crop["size"])[...] = kept
arrays |= {port["name"]: read(port) for port in executable["outputs"]}
np.savez(sys.argv[3], **arrays)
assert not any(name.startswith("d4r") for name in sys.modules)
