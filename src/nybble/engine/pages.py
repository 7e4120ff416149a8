"""KV pages and the prefix cache.

Pages with known contents form a tree: a page's parent holds the positions before it, and its key
is the tokens it holds. A full page never changes and is shared. A partly filled one is a leaf,
which is copied or taken out of the tree, but never shared.

With sparsity, the same tokens give other K and V as a reply than as a prompt. So only a request's
dense positions enter the tree, and only they are filled from it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from contextlib import suppress

from nybble.backends.base import Backend
from nybble.engine.requests import Request
from nybble.errors import ResourceError

Key = tuple[int, ...]
_ROOT = -1


class PageCache:
    """Holds at most `max_pages`. Not thread-safe.

    Of the pages that no request uses it keeps `max_saved`, or the longest sequence yet seen if
    that is more.
    """

    def __init__(self, backend: Backend, max_pages: int, max_saved: int) -> None:
        self._backend = backend
        self._page_tokens = backend.page_tokens
        self._max_pages = max_pages
        self._max_saved = max_saved
        self._n_users: dict[int, int] = {}  # of every allocated page
        self._places: dict[int, tuple[int, Key]] = {}  # page: (parent, key)
        # Sorted, so the best match for some tokens is next to where they would go. No key is a
        # prefix of a sibling's.
        self._children: dict[int, list[tuple[Key, int]]] = {}
        # Unused pages, oldest first. Requests let go of theirs last page first, so a page comes
        # before its parent and the oldest is always a leaf.
        self._saved: OrderedDict[int, None] = OrderedDict()

    @property
    def n_allocated(self) -> int:
        return len(self._n_users)

    @property
    def n_in_use(self) -> int:
        return len(self._n_users) - len(self._saved)

    def acquire(self, request: Request) -> bool:
        """Give a request pages for all its tokens, filled as far as the cache allows, or none."""
        tokens, size = request.tokens, self._page_tokens
        # The last token is always computed, for its logits.
        n_before = len(tokens) - (1 if request.tail is None else len(request.tail))
        n_reusable = self._count_dense(request, n_before) if request.scores is None else 0
        shared, source, n_copied = self._match(tokens, n_reusable)
        n_new = -(-len(tokens) // size) - len(shared)
        if self.n_in_use + n_new + sum(page in self._saved for page in shared) > self._max_pages:
            return False

        for page in shared:
            self._use(page)
        request.pages = shared
        request.n_indexed = len(shared)
        request.n_computed = len(shared) * size
        if n_copied and request.tail is not None and self._is_spare(source, n_copied):
            # A caller that feeds a token at a time would otherwise copy a page for each.
            self._forget(source)
            self._n_users[source] = 1
            request.pages.append(source)
            request.n_computed += n_copied
            n_new, n_copied = n_new - 1, 0
        if n_copied:
            self._refresh(source)
        for _ in range(n_new):
            if not self.extend(request):
                self.release(request)
                return False
            if n_copied:
                if request.pages[-1] != source:  # or else it was evicted just now, intact
                    self._backend.copy_page(source, request.pages[-1])
                request.n_computed += n_copied
                n_copied = 0
        return True

    def extend(self, request: Request) -> bool:
        """Add one page to a request, if there is one to be had."""
        page = None
        if len(self._n_users) < self._max_pages:
            with suppress(ResourceError):  # the machine's limit is lower than the budget
                page = self._backend.allocate_page()
        if page is None:
            if not self._saved:
                return False
            page = next(iter(self._saved))
            self._forget(page)
        self._n_users[page] = 1
        request.pages.append(page)
        return True

    def share(self, request: Request) -> None:
        """Offer the pages that a request has filled to all others."""
        if request.scores is not None:
            return
        n_shareable = self._count_dense(request, request.n_computed)
        while (request.n_indexed + 1) * self._page_tokens <= n_shareable:
            index = request.n_indexed
            own, holder = request.pages[index], self._insert(request, index)
            if holder != own:  # the same tokens give the same bits, so one copy will do
                self._use(holder)
                request.pages[index] = holder
                self._free(own)
            request.n_indexed += 1

    def release(self, request: Request) -> None:
        """Take a request's pages back, and save what it computed."""
        self.share(request)
        if request.scores is None:
            self._max_saved = max(self._max_saved, len(request.pages))
            if self._count_dense(request, request.n_computed) % self._page_tokens:
                self._refresh(self._insert(request, request.n_indexed))
        for page in reversed(request.pages):
            self._n_users[page] -= 1
            if page not in self._places:
                self._free(page)
            elif not self._n_users[page]:
                self._saved[page] = None
        request.pages = []
        request.n_indexed = request.n_computed = 0
        self.keep_saved(self._max_saved)

    def keep_saved(self, n_pages: int) -> None:
        """Free the oldest of the pages that no request uses."""
        while len(self._saved) > n_pages:
            self._discard(next(iter(self._saved)))

    def clear(self) -> None:
        """Free every page, in whatever state an interrupted method left the tables."""
        self._places.clear()
        self._children.clear()
        self._saved.clear()
        while self._n_users:
            self._backend.free_page(self._n_users.popitem()[0])

    def _count_dense(self, request: Request, n_tokens: int) -> int:
        """How many of a request's first `n_tokens` have the K and V that a prompt would."""
        return min(n_tokens, request.n_dense) if self._backend.is_sparse else n_tokens

    def _is_spare(self, page: int, n_tokens: int) -> bool:
        """Whether it is an unused leaf that holds no more than `n_tokens`."""
        return page in self._saved and len(self._places[page][1]) == n_tokens

    def _match(self, tokens: list[int], n_tokens: int) -> tuple[list[int], int, int]:
        """The full pages that start `tokens[:n_tokens]`, a further page, and its share of them."""
        pages: list[int] = []
        size = self._page_tokens
        for start in range(0, n_tokens, size):
            key = tuple(tokens[start : min(start + size, n_tokens)])
            siblings = self._children.get(pages[-1] if pages else _ROOT, [])
            at = bisect_left(siblings, (key,))
            if len(key) == size and at < len(siblings) and siblings[at][0] == key:
                pages.append(siblings[at][1])
                continue
            neighbours = siblings[max(at - 1, 0) : at + 1]
            n_common, page = max(
                ((_common_length(key, other), page) for other, page in neighbours),
                default=(0, _ROOT),
            )
            return pages, page, n_common
        return pages, _ROOT, 0

    def _insert(self, request: Request, index: int) -> int:
        """Put one page in the tree and return it, or return one that has its tokens already."""
        start = index * self._page_tokens
        stop = self._count_dense(request, min(start + self._page_tokens, request.n_computed))
        key = tuple(request.tokens[start:stop])
        parent = request.pages[index - 1] if index else _ROOT
        siblings = self._children.setdefault(parent, [])
        at = bisect_left(siblings, (key,))
        if at < len(siblings) and siblings[at][0][: len(key)] == key:
            return siblings[at][1]
        page = request.pages[index]
        siblings.insert(at, (key, page))
        self._places[page] = (parent, key)
        if at:
            earlier_key, earlier_page = siblings[at - 1]
            if key[: len(earlier_key)] == earlier_key:
                self._discard(earlier_page)
        return page

    def _use(self, page: int) -> None:
        self._n_users[page] += 1
        self._saved.pop(page, None)

    def _refresh(self, page: int) -> None:
        if page in self._saved:
            self._saved.move_to_end(page)

    def _forget(self, page: int) -> None:
        """Take a saved leaf out of the tree."""
        del self._saved[page]
        parent, key = self._places.pop(page)
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, (key,))]
        if not siblings:
            del self._children[parent]

    def _discard(self, page: int) -> None:
        self._forget(page)
        self._free(page)

    def _free(self, page: int) -> None:
        del self._n_users[page]
        self._backend.free_page(page)


def _common_length(first: Key, second: Key) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
