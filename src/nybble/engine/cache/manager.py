"""Gives sequences their pages and recurrent states, and saves what they have computed."""

from __future__ import annotations

from bisect import insort
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from nybble.backends.base import NO_PAGE, Backend
from nybble.engine.cache.blocks import BlockPool, CacheBlock
from nybble.engine.cache.budget import Account
from nybble.engine.cache.disk.restoring import StoredPrefix
from nybble.engine.cache.disk.saving import DiskCache
from nybble.engine.cache.disk.store import BlockStore
from nybble.engine.cache.kinds import UNLIMITED, Footprint, PagedGroup, RecurrentStates
from nybble.engine.cache.matching import Match, find_match
from nybble.engine.cache.sequence import SequenceCache
from nybble.engine.cache.tree import Key, PrefixNode, PrefixTree, Snapshot, common_length

# A step reads this many tokens in about the time of one, so sharing fewer gains nothing.
_LEAST_SHARED_TOKENS = 16
SPARE_STATES_SHARE = 1 / 3  # the most of a cache budget that a GPU's further states take


class CacheLimits(NamedTuple):
    max_bytes: int
    # What no sequence uses is kept up to this size, or that of the longest sequence yet seen.
    max_evictable_bytes: int
    account: Account | None = None  # in a budget that other models share
    store: BlockStore | None = None  # keeps a copy of the prefix cache on disk
    # A GPU has a fixed number of recurrent states. `max_bytes` counts only two of them.
    max_states: int | None = None


class CacheManager:
    """The only code that changes a SequenceCache. It is not thread-safe."""

    def __init__(self, backend: Backend, limits: CacheLimits) -> None:
        self.footprint = Footprint(backend)
        self.capacity = self.footprint.longest(limits.max_bytes)  # in tokens of one sequence
        self._max_states = limits.max_states
        spare_bytes = ((limits.max_states or 2) - 2) * backend.state_bytes
        self.pool = BlockPool(limits.max_bytes + spare_bytes, limits.account)
        self._n_held = 0  # sequences
        self.account = limits.account
        self._backend = backend
        self._page_tokens = backend.page_tokens
        self._max_evictable_bytes = limits.max_evictable_bytes + spare_bytes
        self._tree = PrefixTree(self.pool)
        self._needs_snapshots = bool(self.footprint.recurrent or self.footprint.windowed)
        self._disk: DiskCache | None = None
        if limits.store is not None:
            self._disk = DiskCache(limits.store, self.footprint, self._page_tokens)

    def budget_for(self, n_tokens: int) -> int:
        """A cache budget that has room for a sequence of this length."""
        share = 1 - SPARE_STATES_SHARE if self._max_states else 1
        return int(self.footprint.bytes_for(n_tokens) / share)

    def acquire(self, sequence: SequenceCache, n_reusable: int) -> bool:
        """Give a sequence its blocks, with up to `n_reusable` tokens filled in, or give it none."""
        if self._max_states and 2 * (self._n_held + 1) > self._max_states:
            return False
        # With sparsity, the same tokens give other K and V as a reply than as a prompt. So only
        # dense positions enter the prefix cache, and only they are filled from it.
        n_shareable = sequence.n_dense if self._backend.is_sparse else UNLIMITED
        sequence.n_shareable = 0 if sequence.is_private else n_shareable
        n_reusable = min(n_reusable, sequence.n_shareable)
        root = self._tree.root(sequence.salt)
        match = find_match(root, sequence, n_reusable, self.footprint, self._page_tokens)
        self._share_path(sequence, match)
        if not (
            self._has_room(sequence)
            and self._resume(sequence, match)
            and self.reserve(sequence, len(sequence.tokens))
        ):
            self._take_back(sequence)
            return False
        self._n_held += 1
        if self._needs_snapshots:
            if match.n_known >= match.n_tokens + _LEAST_SHARED_TOKENS:
                self._plan_snapshot(sequence, match.n_known)
            # The first serves a chat's next turn, and the second the same prompt again.
            for position in (sequence.n_history, n_reusable):
                if position < sequence.n_prompt:
                    self._plan_snapshot(sequence, position)
        if self._disk is not None and sequence.n_shareable:
            self._disk.begin(sequence, match, n_reusable)
        return True

    def advance_restore(self, sequence: SequenceCache, *, may_load: bool) -> None:
        """Act on what the disk has answered. The last call clears `sequence.restore`."""
        restore = sequence.restore
        if restore is None or restore.is_busy:
            return
        found = restore.found
        if found is not None and restore.is_loaded:
            self._skip_to(sequence, found.n_tokens)
        elif restore.is_loading:
            self._drop_later_windows(sequence)
            restore.search()  # A file was damaged or has gone, but a shorter prefix may be whole.
            return
        elif found is not None:
            if not may_load:
                return
            if (targets := self._blocks_to_fill(sequence, found)) is not None:
                restore.load(targets)
                return
            self._drop_later_windows(sequence)
        if self._needs_snapshots and restore.n_known >= sequence.n_computed + _LEAST_SHARED_TOKENS:
            self._plan_snapshot(sequence, restore.n_known)
        sequence.restore = None

    def reserve(self, sequence: SequenceCache, n_tokens: int) -> bool:
        """Add the blocks that the next step toward `n_tokens` needs, as far as there are any."""
        if (recurrent := self.footprint.recurrent) and sequence.next_state is None:
            sequence.next_state = self._allocate(recurrent)
            if sequence.next_state is None:
                return False
        is_whole = True
        for kind, pages in zip(self.footprint.groups, sequence.pages, strict=True):
            end = min(n_tokens, sequence.n_computed + kind.n_ahead())
            while len(pages) * self._page_tokens < end and (page := self._allocate(kind)):
                self._append(sequence, kind.group, page)
            is_whole &= len(pages) * self._page_tokens >= end
        self._count_reserved(sequence)
        return is_whole

    def reserve_draft_pages(self, sequence: SequenceCache, n_drafted: int) -> int:
        """Make room for drafted tokens at no other sequence's cost, and say for how many."""
        if sequence.n_reserved < len(sequence.tokens) + n_drafted:
            self.reserve(sequence, len(sequence.tokens) + n_drafted)
        return min(n_drafted, sequence.n_reserved - len(sequence.tokens))

    def free_draft_pages(self, sequence: SequenceCache) -> None:
        if sequence.restore is not None:
            return
        n_pages = -(-len(sequence.tokens) // self._page_tokens)
        for kind in self.footprint.groups:
            self._truncate(sequence, kind.group, n_pages)
        self._count_reserved(sequence)

    def commit(self, sequence: SequenceCache, n_kept: int) -> None:
        """Count `n_kept` tokens of the last step as computed, and offer them to other sequences."""
        end = sequence.n_computed = sequence.n_computed + n_kept
        if sequence.next_state is not None:
            self._swap_states(sequence)
        if sequence.before_draft is not None:
            return
        if end >= len(sequence.path) * self._page_tokens:
            self._share_full_pages(sequence)
        while sequence.snapshots_due and sequence.snapshots_due[0] <= end:
            self._take_snapshot(sequence, sequence.snapshots_due.pop(0))
        for kind in self.footprint.windowed:
            index = kind.first_page(end) - 1
            while index >= 0 and sequence.page_tables[kind.group][index] != NO_PAGE:
                self._replace(sequence, kind.group, index, CacheBlock(kind))
                index -= 1

    def begin_draft(self, sequence: SequenceCache) -> None:
        """Until `end_draft`, the committed tokens are guesses that may be taken back."""
        if sequence.before_draft is None:
            if sequence.state is not None:
                self.pool.use(sequence.state)
            sequence.before_draft = sequence.n_computed, sequence.state

    def end_draft(self, sequence: SequenceCache, n_valid: int) -> None:
        """Go back to `n_valid` tokens or fewer, but not to before the draft."""
        if sequence.before_draft is None:
            return
        (n_before, unwanted), sequence.before_draft = sequence.before_draft, None
        if n_valid < sequence.n_computed:
            if self.footprint.recurrent is not None:
                n_valid, sequence.state, unwanted = n_before, unwanted, sequence.state
            sequence.n_computed = max(n_valid, n_before)
        if unwanted is not None:
            self.pool.release(unwanted)

    def will_share(self, running: SequenceCache, waiting: SequenceCache, n_reusable: int) -> bool:
        """Whether `running` is about to compute a prefix for which `waiting` should wait."""
        at = running.n_computed
        n_common = min(running.n_prompt, running.n_shareable, len(waiting.tokens))
        if at >= n_common or running.tokens[at] != waiting.tokens[at]:
            return False
        if waiting.is_private or running.salt != waiting.salt:
            return False
        n_common = common_length(running.key(0, n_common), waiting.key(0, n_common))
        if n_common < running.n_prompt:
            n_common = min(n_common, n_reusable)
            if not (waiting.exact_reuse and self.footprint.recurrent):
                n_common -= n_common % self._page_tokens
        if n_common <= at or min(n_common, n_reusable) < _LEAST_SHARED_TOKENS:
            return False
        if self._needs_snapshots or n_common % self._page_tokens:
            self._plan_snapshot(running, n_common)
        return True

    def release(self, sequence: SequenceCache) -> None:
        """Take a sequence's blocks back, and leave what it computed in the prefix cache."""
        if not sequence.is_held:
            return
        self._n_held -= 1
        self.end_draft(sequence, 0)
        self._share_full_pages(sequence)
        if end := min(sequence.n_computed, sequence.n_shareable):
            if self._needs_snapshots and end == sequence.n_computed:
                self._take_snapshot(sequence, end)
            if end % self._page_tokens:
                self._insert(sequence, end)
                sequence.path[-1].ends.add(self._last_key(sequence, end))
            if self._disk is not None:
                self._disk.save_ended(sequence, end)
            # Room is kept for the longest sequence, with its snapshots of the prompt's end.
            n_bytes = self.footprint.bytes_for(end) + self._backend.state_bytes
            self._max_evictable_bytes = max(self._max_evictable_bytes, n_bytes)
        self._take_back(sequence)
        self.evict(self.pool.n_bytes - self.pool.used_bytes - self._max_evictable_bytes)

    def evict(self, n_bytes: int) -> int:
        """Free `n_bytes` of what no sequence uses, oldest first, and say how many were freed."""
        before = self.pool.n_bytes
        while before - self.pool.n_bytes < n_bytes and self._tree.evict_oldest():
            pass
        return before - self.pool.n_bytes

    def clear(self, sequences: Iterable[SequenceCache]) -> None:
        """Free everything, in whatever state an interrupted method left the tables."""
        for sequence in sequences:
            sequence.reset()
        self._n_held = 0
        self._tree.clear()
        self.pool.clear()

    def close(self) -> None:
        """Finish writing to disk, and let go of the back end's memory."""
        if self._disk is not None:
            self._disk.flush()
            self.pool.take_back_all()

    def _has_room(self, sequence: SequenceCache) -> bool:
        """Whether eviction could supply all that a sequence needs beyond the pages it shares."""
        n_tokens, pool = len(sequence.tokens), self.pool
        shared = Counter(page.kind for page in sequence.blocks() if page.id != NO_PAGE)
        for kind in self.footprint.fixed:
            if pool.n_used[kind] - shared[kind] + kind.most_pages(n_tokens) > kind.n_pages:
                return False
        n_shared = sum(kind.block_bytes * n for kind, n in shared.items())
        return pool.used_bytes - n_shared + self.footprint.bytes_for(n_tokens) <= pool.max_bytes

    def _blocks_to_fill(
        self, sequence: SequenceCache, found: StoredPrefix
    ) -> list[tuple[str, CacheBlock]] | None:
        """Only a later window's pages are not reserved yet. None if there is no room for them."""
        targets = []
        for name, kind, index in found.blocks:
            if isinstance(kind, RecurrentStates):
                assert sequence.next_state is not None
                targets.append((name, sequence.next_state))
                continue
            pages = sequence.pages[kind.group]
            while len(pages) <= index:
                if (
                    page := self._allocate(kind) if len(pages) == index else CacheBlock(kind)
                ) is None:
                    return None
                self._append(sequence, kind.group, page)
            targets.append((name, pages[index]))
        return targets

    def _drop_later_windows(self, sequence: SequenceCache) -> None:
        """Undo `_blocks_to_fill`."""
        for kind in self.footprint.windowed:
            self._truncate(sequence, kind.group, sequence.n_reserved // self._page_tokens)

    def _skip_to(self, sequence: SequenceCache, end: int) -> None:
        """Count the tokens whose blocks have been read from disk as computed."""
        for kind in self.footprint.windowed:
            for index in range(kind.first_page(sequence.n_computed), kind.first_page(end)):
                self._replace(sequence, kind.group, index, CacheBlock(kind))
        later = [position for position in sequence.snapshots_due if position > end]
        sequence.snapshots_due = [end, *later] if self._needs_snapshots else later
        self.commit(sequence, end - sequence.n_computed)
        self._count_reserved(sequence)

    def _allocate(self, kind: PagedGroup | RecurrentStates) -> CacheBlock | None:
        while (block := self.pool.allocate(kind)) is None and self._tree.evict_oldest():
            pass
        return block

    def _share_path(self, sequence: SequenceCache, match: Match) -> None:
        """Give a sequence the full pages of a match."""
        sequence.path = match.path
        for node in match.path:
            self._tree.use(node)
        for kind in self.footprint.groups:
            first = kind.first_page(match.n_tokens)
            shared = [node.pages[kind.group] for node in match.path[first + 1 :]]
            for page in shared:
                self.pool.use(page)
            sequence.pages.append([CacheBlock(kind)] * first + shared)
            sequence.page_tables.append([page.id for page in sequence.pages[-1]])

    def _resume(self, sequence: SequenceCache, match: Match) -> bool:
        """Give a sequence a match's recurrent state, and a last page that it may write to."""
        sequence.n_computed, sequence.state = match.n_tokens, match.state
        if match.state is not None:
            self.pool.use(match.state)
        for group, page in enumerate(match.last_pages):
            self.pool.use(page)
            self._append(sequence, group, page)
        source = match.source
        is_leaf = (
            isinstance(source, PrefixNode) and len(source.key) == match.n_tokens % self._page_tokens
        )
        if source is not None and is_leaf and sequence.takes_leaf:
            self._tree.remove(source)
        elif source is not None:
            self._tree.refresh(source)
        groups = self.footprint.groups if match.last_pages else []
        return all(self._own_last_page(sequence, kind) for kind in groups)

    def _own_last_page(self, sequence: SequenceCache, kind: PagedGroup) -> bool:
        """Copy a shared page, unless eviction leaves this sequence as its only holder."""
        page = sequence.pages[kind.group][-1]
        while page.n_users > 1 or page.n_keepers:
            if (copy := self.pool.allocate(kind)) is not None:
                kind.copy(page.id, copy.id)
                self._replace(sequence, kind.group, -1, copy)
                return True
            if not self._tree.evict_oldest():
                return False
        sequence.pages[kind.group][-1] = self.pool.transfer(page)
        return True

    def _swap_states(self, sequence: SequenceCache) -> None:
        previous, sequence.state = sequence.state, sequence.next_state
        if previous is not None and previous.n_users == 1 and not previous.n_keepers:
            previous.take_back()
            sequence.next_state = previous
        else:
            sequence.next_state, sequence.n_reserved = None, 0
            if previous is not None:
                self.pool.release(previous)

    def _share_full_pages(self, sequence: SequenceCache) -> None:
        n_tokens = min(sequence.n_computed, sequence.n_shareable)
        while (end := len(sequence.path) * self._page_tokens) <= n_tokens:
            node, index = self._insert(sequence, end), len(sequence.path) - 1
            self._tree.use(node)
            sequence.path.append(node)
            for group, page in enumerate(node.pages):
                own = sequence.pages[group][index]
                if page.id == NO_PAGE:
                    node.pages[group] = own
                elif page is not own and own.id != NO_PAGE:
                    # The same tokens give the same bits, so one copy of the page will do.
                    self.pool.use(page)
                    self._replace(sequence, group, index, page)
            if self._disk is not None:
                for kind in self.footprint.unwindowed:
                    self._disk.save_pages(sequence, kind, range(index, index + 1))

    def _insert(self, sequence: SequenceCache, end: int) -> PrefixNode:
        """Put the page after the sequence's path in the tree, with its tokens before `end`."""
        index = len(sequence.path) - 1
        key = sequence.key(index * self._page_tokens, end)
        self._note_prompt_ends(sequence, index, end)
        return self._tree.insert(sequence.path[-1], key, [each[index] for each in sequence.pages])

    def _note_prompt_ends(self, sequence: SequenceCache, index: int, n_tokens: int) -> None:
        for end in (sequence.n_history, sequence.n_prompt):
            if end <= n_tokens and end // self._page_tokens == index and end % self._page_tokens:
                sequence.path[index].ends.add(self._last_key(sequence, end))

    def _plan_snapshot(self, sequence: SequenceCache, position: int) -> None:
        is_new = position not in sequence.snapshots_due
        if is_new and sequence.n_computed < position <= sequence.n_shareable:
            insort(sequence.snapshots_due, position)

    def _take_snapshot(self, sequence: SequenceCache, position: int) -> None:
        """A snapshot copies nothing: the sequence writes only later positions and other states."""
        if sequence.state is not None and position != sequence.n_computed:
            return
        index, key = position // self._page_tokens, self._last_key(sequence, position)
        last_pages = [pages[index] for pages in sequence.pages] if key else []
        window_pages = [
            page
            for kind in self.footprint.windowed
            for page in sequence.pages[kind.group][kind.first_page(position) : index]
        ]
        self._note_prompt_ends(sequence, index, position)
        parent = sequence.path[index]
        self._tree.add_snapshot(Snapshot(parent, key, sequence.state, last_pages, window_pages))
        if self._disk is not None:
            self._disk.save_snapshot(sequence, position)

    def _last_key(self, sequence: SequenceCache, end: int) -> Key:
        return sequence.key(end - end % self._page_tokens, end)

    def _take_back(self, sequence: SequenceCache) -> None:
        for block in sequence.blocks():
            self.pool.release(block)
        self._tree.release(sequence.path)
        sequence.reset()

    def _append(self, sequence: SequenceCache, group: int, page: CacheBlock) -> None:
        sequence.pages[group].append(page)
        sequence.page_tables[group].append(page.id)

    def _replace(self, sequence: SequenceCache, group: int, index: int, page: CacheBlock) -> None:
        self.pool.release(sequence.pages[group][index])
        sequence.pages[group][index], sequence.page_tables[group][index] = page, page.id

    def _truncate(self, sequence: SequenceCache, group: int, n_pages: int) -> None:
        while len(sequence.pages[group]) > n_pages:
            sequence.page_tables[group].pop()
            self.pool.release(sequence.pages[group].pop())

    def _count_reserved(self, sequence: SequenceCache) -> None:
        lacks_state = self.footprint.recurrent is not None and sequence.next_state is None
        n_pages = min(map(len, sequence.pages), default=UNLIMITED)
        sequence.n_reserved = 0 if lacks_state else n_pages * self._page_tokens
