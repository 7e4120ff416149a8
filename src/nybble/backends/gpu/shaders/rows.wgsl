// What steps.py uploads. A place is where the cache holds a row: its position, except that an
// encoder's texts lie one after another.
struct Row {
  token: u32,
  position: u32,
  origin: u32,  // its number among all the step's rows
  tables: u32,  // Here the step's words tell where each of its sequence's page tables is.
  angles: u32,  // where its cosines and sines are
  place: u32,
  end: u32,  // It sees only the places before this one.
  windowed_end: u32,  // This takes the place of `end` in a layer with a window, and is no less.
  is_second_text: u32,
  adapter: u32,  // its LoRA adapter, or all ones for none
}

struct Rows { count: u32, each: array<Row> }
