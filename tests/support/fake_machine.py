"""Files for a folder that stands in for /proc and /sys."""

CPUS = "sys/devices/system/cpu"
NODES = "sys/devices/system/node"


def stage(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def nodes(*cpu_lists, free_gb=(8, 8, 8, 8), cached_gb=0, sockets=(0, 1, 2, 3)):
    """NUMA nodes, in the kernel's formats."""
    files = {f"{NODES}/online": f"0-{len(cpu_lists) - 1}"}
    for node, cpus in enumerate(cpu_lists):
        distances = [12 if socket == sockets[node] else 32 for socket in sockets[: len(cpu_lists)]]
        distances[node] = 10
        files[f"{NODES}/node{node}/cpulist"] = cpus
        files[f"{NODES}/node{node}/distance"] = " ".join(map(str, distances))
        files[f"{NODES}/node{node}/meminfo"] = (
            f"Node {node} MemFree:        {free_gb[node] * 2**20} kB\n"
            f"Node {node} Inactive(file): {cached_gb * 2**20} kB\n"
            f"Node {node} HugePages_Total:     0"
        )
    return files
