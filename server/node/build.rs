use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let files = protox::compile(["stored.proto", "peer.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        .codec_path("ringkeep_proto::BoundedCodec")
        .compile_fds(files)?;
    Ok(())
}
