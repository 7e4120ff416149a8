// What states.py uploads. A run is one chunk's rows, and its two states may be the same.
struct Run { first_row: u32, n_rows: u32, state: u32, next_state: u32 }
struct Runs { count: u32, each: array<Run> }

const NO_STATE = 0xffffffffu;  // It reads as zeros.
