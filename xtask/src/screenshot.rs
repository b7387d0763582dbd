//! The README's picture of the TUI.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{Binaries, setup};

/// A PNG, since the lines of an SVG's text join up only in the right font.
pub fn draw(shell: &Shell, binaries: &Binaries) -> Result<()> {
    setup::packages(shell, &[("librsvg2-bin", "rsvg-convert")])?;
    let screen = binaries.lab(shell).arg("screenshot").read()?;
    let svg = anstyle_svg::Term::new().palette(anstyle_svg::WIN10_CONSOLE).render_svg(&screen);
    // librsvg dims text only by its fill.
    let svg = svg.replace("opacity:", "fill-opacity:");
    Ok(cmd!(shell, "rsvg-convert --zoom 1.5 --output docs/tui.png").stdin(svg).run()?)
}
