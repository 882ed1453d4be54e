use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=ringkeep");
    let files = protox::compile(
        ["kv", "cluster", "users"].map(|f| format!("ringkeep/v1/{f}.proto")),
        ["."],
    )?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), files.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        // Few writes have a fence, and every operation would be the larger for it.
        .boxed("fence")
        .boxed("collection")
        .boxed("cache_info")
        // It holds a password.
        .skip_debug([".ringkeep.v1.PutUserRequest"])
        .codec_path("crate::BoundedCodec")
        .compile_fds(files)?;
    Ok(())
}
