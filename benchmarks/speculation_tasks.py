"""The prompts of speculation.py. They are model-written."""

QUOTING = {
    "edit code": """\
Rename the class Inventory to Stockroom in this code.
Reply with the complete code and nothing else.

```python
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(name)
        self.items[name] -= count

    def total(self):
        return sum(self.items.values())
```""",
    "fix text": """\
Fix the spelling mistakes in this text. Reply with the corrected text and nothing else.

The harbour libary will close on Monday for repairs to its roof. Readers may return books through
the slot beside the main enterance, and no fines will be charged until the building opens again.
The reading room moves to the old customs house, wich has forty seats and a small collection of
newspapers. Staff expect the work to take six weeks, but a wet spring could delay it. Anyone who
has reserved a book will recieve a message when it is ready to collect.""",
    "extract fields": """\
Extract the fields item, address, instructions and problem from this note as JSON.
Copy each value word for word.

The item is a solid oak dining table with six matching chairs and two extension leaves. The address
is Unit 14, Riverside Business Park, 220 Old Mill Road, Northfield. The instructions are to ring
the bell at the loading dock behind the building and wait for the warehouse manager. The problem is
that two of the chairs arrived with cracked legs and the box of screws was missing.""",
}

PROSE = {
    "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "explanation": "Explain why the seasons change, in a few paragraphs of plain prose.",
}
