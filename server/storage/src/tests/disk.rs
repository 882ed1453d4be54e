//! The `Disk` contract, on a real and a simulated disk.

use crate::{
    Disk, Error, RealDisk,
    sim::{Power, SimDisk},
};

fn check_contract(disk: &dyn Disk) {
    let read = |name| disk.open(name).unwrap().read_all().unwrap();
    assert!(disk.list().unwrap().is_empty());
    for error in
        [disk.open("gone").err(), disk.remove("gone").err(), disk.rename("gone", "x").err()]
    {
        assert!(matches!(&error, Some(Error::Io { path, .. }) if path.ends_with("gone")));
    }

    let b = disk.create("b").unwrap();
    b.write_at(2, b"hello").unwrap();
    b.write_at(3, b"E").unwrap();
    b.write_at(99, b"").unwrap();
    assert_eq!(read("b"), b"\0\0hEllo");
    b.sync().unwrap();
    let mut two = [0; 2];
    b.read_at(5, &mut two).unwrap();
    assert_eq!(&two, b"lo");
    assert!(b.read_at(6, &mut two).is_err());

    disk.create("a").unwrap().write_at(0, b"other").unwrap();
    assert_eq!(disk.list().unwrap(), ["a", "b"]);
    disk.rename("b", "a").unwrap();
    disk.sync_dir().unwrap();
    assert_eq!(disk.list().unwrap(), ["a"]);
    b.write_at(0, b"!").unwrap();
    assert_eq!(read("a"), b"!\0hEllo");

    disk.create("a").unwrap();
    assert_eq!(read("a"), b"");
    disk.remove("a").unwrap();
    assert!(disk.list().unwrap().is_empty());
    assert_eq!(b.read_all().unwrap(), b"!\0hEllo", "a handle outlives its name");
    assert_ne!(disk.random_u64().unwrap(), disk.random_u64().unwrap());
}

#[test]
fn real_disk_keeps_the_contract() {
    let dir = tempfile::tempdir().unwrap();
    check_contract(&RealDisk::open(dir.path().join("made/on/demand")).unwrap());
}

#[test]
fn simulated_disk_keeps_the_contract() {
    check_contract(&*SimDisk::new(&Power::new(1)));
}
