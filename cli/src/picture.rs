//! Draws a tensor's pattern as a PNG.

use std::{collections::HashSet, path::Path};

use binsparse::{Error, Pattern, PatternCell, Result, Tensor};

/// What the colours mean.
pub const LEGEND: &str = "\
dark blue     values; darker where a cell holds more of them
green         mirrors of the stored triangle
light blue    stored values that equal the fill
white         nothing stored
orange        padding; pale where its block is not stored
black lines   the edges of stored blocks; grey for the other blocks";

type Colour = [u8; 3];
const EMPTY: Colour = [255, 255, 255];
const VALUE: Colour = [23, 63, 135];
const MIRROR: Colour = [0, 133, 119];
const STORED_FILL: Colour = [200, 219, 243];
const PADDING: Colour = [253, 236, 214];
const STORED_PADDING: Colour = [243, 171, 100];
const BLOCK_EDGE: Colour = [15, 15, 15];
const GRID: Colour = [215, 215, 215];
const FRAME: Colour = [110, 110, 110];

const MOST_PIXELS_PER_CELL: usize = 32;
/// A vector still gets a picture that is this many pixels thick.
const LEAST_SIDE: usize = 24;
/// Lines around blocks would hide the pattern if they came closer than this many pixels.
const LEAST_LINE_SPACING: usize = 5;
/// Cells of this many pixels get a pale gap between them, so that they can be counted.
const LEAST_ZOOM_WITH_GAPS: usize = 8;

pub fn write(tensor: &Tensor, path: &Path) -> Result<()> {
    // A slip must not turn a tensor's file into a picture.
    if path.exists() && !crate::options::has_extension(path, &["png"]) {
        return Err(Error::request(format!(
            "{path:?} exists, and is not named .png, so it is not replaced"
        )));
    }
    let (width, pixels) = draw(&tensor.pattern()?);
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width as u32, (pixels.len() / width) as u32);
    encoder.set_color(png::ColorType::Rgb);
    let encoded = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(pixels.as_flattened())?;
        writer.finish()
    });
    encoded.map_err(|error| Error::Io { path: path.into(), source: error.into() })?;
    binsparse::write_file(path, &bytes)
}

/// The width of the picture, and its pixels, within a frame of one pixel.
fn draw(&Pattern { rows, columns, ref cells, .. }: &Pattern) -> (usize, Vec<Colour>) {
    let zoom = (Pattern::MOST_CELLS / rows.max(columns)).min(MOST_PIXELS_PER_CELL);
    let [tall, wide] = [rows, columns].map(|cells| zoom.max(LEAST_SIDE.div_ceil(cells)));
    let most = cells.iter().map(|cell| cell.values.saturating_add(cell.mirrors)).max();
    let occupied = cells.iter().filter(|cell| cell.values | cell.mirrors | cell.fills > 0);
    let stored: HashSet<u64> = occupied.map(|cell| cell.block).collect();
    let has_room = |step: usize, pixels: usize| {
        let pairs = cells.iter().zip(cells.iter().skip(step));
        let lines = pairs.filter(|(a, b)| a.block != b.block).count();
        lines * LEAST_LINE_SPACING <= cells.len() * pixels
    };
    let has_blocks = cells.iter().any(|cell| cell.block != 0);
    let has_edges = has_room(columns, tall) && has_room(1, wide);
    let (width, height) = (columns * wide + 2, rows * tall + 2);
    let mut pixels = vec![FRAME; width * height];
    let cell_at = |y: usize, x: usize| cells[y / tall * columns + x / wide];
    for (y, x) in (0..height - 2).flat_map(|y| (0..width - 2).map(move |x| (y, x))) {
        let cell = cell_at(y, x);
        let before = [cell_at(y.saturating_sub(1), x), cell_at(y, x.saturating_sub(1))];
        let mut others = before.iter().filter(|other| other.block != cell.block).peekable();
        let is_stored = |cell: &PatternCell| has_blocks && stored.contains(&cell.block);
        let colour = match others.peek().copied() {
            Some(_) if has_edges && (is_stored(&cell) || others.any(is_stored)) => BLOCK_EDGE,
            Some(_) if has_edges => GRID,
            _ => colour(&cell, most.unwrap_or(0), cell.is_padding && is_stored(&cell)),
        };
        let is_gap = zoom >= LEAST_ZOOM_WITH_GAPS
            && colour != BLOCK_EDGE
            && colour != GRID
            && (y % tall == 0 || x % wide == 0);
        pixels[(y + 1) * width + x + 1] = if is_gap { blend(EMPTY, colour, 0.6) } else { colour };
    }
    (width, pixels)
}

/// The colour of a cell, where the fullest one has `most` values.
fn colour(cell: &PatternCell, most: u32, in_stored_block: bool) -> Colour {
    match cell.values.saturating_add(cell.mirrors) {
        0 if cell.fills > 0 => STORED_FILL,
        0 if cell.is_padding && in_stored_block => STORED_PADDING,
        0 if cell.is_padding => PADDING,
        0 => EMPTY,
        count => {
            // On a scale of logarithms that starts well above white, a lone value can be seen.
            let density = (count as f32).ln_1p() / (most as f32).ln_1p();
            let full = if cell.mirrors > cell.values { MIRROR } else { VALUE };
            blend(EMPTY, full, 0.35 + 0.65 * density)
        }
    }
}

fn blend(from: Colour, to: Colour, share: f32) -> Colour {
    std::array::from_fn(|k| {
        (f32::from(from[k]) * (1.0 - share) + f32::from(to[k]) * share).round() as u8
    })
}
