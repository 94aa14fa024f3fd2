//! `list-api FILE.json`

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("usage: list-api FILE.json")?;
    for item in public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?.items() {
        // The compiler's own traits, which a program cannot name.
        if !["marker::Freeze for", "marker::UnsafeUnpin for"].iter().any(|name| item.to_string().contains(name)) {
            println!("{item}");
        }
    }
    Ok(())
}
