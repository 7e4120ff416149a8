// Places in `routes`, which products/kernels.py describes.
const NOBODY = 0xffffffffu;  // the expert of an item that another device computes

fn weight_at(item: u32) -> u32 { return rows.count * op.n_chosen + item; }
fn list_of(expert: u32) -> u32 { return 2u * rows.count * op.n_chosen + expert * (1u + rows.count); }
