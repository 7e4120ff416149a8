"""The KV pages of a model whose layers lie on two devices."""

from __future__ import annotations

from dataclasses import replace

from nybble.backends.base import NO_PAGE, CacheGroup, Chunk
from nybble.backends.cpu import CpuBackend
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.gpu.pages import FreePages, count_pages


class SplitPages:
    """A group has the layers of both devices that share a window.

    Its page is the GPU's of that number, and one that the CPU allocates.
    """

    def __init__(self, gpu: GpuBackend, cpu: CpuBackend) -> None:
        self._gpu, self._cpu = gpu, cpu
        both = [*gpu.groups, *cpu.groups]
        windows = sorted({group.window for group in both}, key=lambda window: window or 0)
        self.groups = [
            CacheGroup(
                sum(group.page_bytes for group in both if group.window == window),
                window,
                count_pages(window, gpu.n_pages, gpu.max_step_tokens),
            )
            for window in windows
        ]
        # These give a device's own number for each group that it has a part of.
        self._gpu_groups, self._cpu_groups = (
            {windows.index(group.window): own for own, group in enumerate(device.groups)}
            for device in (gpu, cpu)
        )
        self._cpu_pages = {group: {NO_PAGE: NO_PAGE} for group in self._cpu_groups}
        self._free = FreePages(self.groups)

    def allocate(self, group: int) -> int:
        page = self._free.take(group)
        try:
            if group in self._cpu_groups:
                self._cpu_pages[group][page] = self._cpu.allocate_page(self._cpu_groups[group])
        except BaseException:
            self._free.give_back(group, page)
            raise
        return page

    def free(self, group: int, page: int) -> None:
        self._free.give_back(group, page)
        if group in self._cpu_groups:
            self._cpu.free_page(self._cpu_groups[group], self._cpu_pages[group].pop(page))

    def copy(self, group: int, source: int, target: int) -> None:
        if group in self._gpu_groups:
            self._gpu.copy_page(self._gpu_groups[group], source, target)
        if group in self._cpu_groups:
            pages = self._cpu_pages[group]
            self._cpu.copy_page(self._cpu_groups[group], pages[source], pages[target])

    def on_gpu(self, chunk: Chunk) -> Chunk:
        return replace(chunk, page_tables=[chunk.page_tables[group] for group in self._gpu_groups])

    def cpu_tables(self, chunk: Chunk) -> list[list[int]]:
        return [
            [pages[page] for page in chunk.page_tables[group]]
            for group, pages in self._cpu_pages.items()
        ]
