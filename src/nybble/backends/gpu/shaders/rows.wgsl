// What steps.py uploads.
struct Row {
  token: u32,
  position: u32,
  origin: u32,  // its place among all the step's rows
  tables: u32,  // where its sequence's page tables are in the step's words
  angles: u32,  // where its cosines and sines are
}

struct Rows { count: u32, each: array<Row> }
