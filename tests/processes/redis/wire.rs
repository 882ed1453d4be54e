//! A Redis client that shows replies exactly as they came.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::harness::PATIENCE;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub marker: u8,
    /// The rest of its line, or a bulk string's bytes.
    pub text: Vec<u8>,
    pub items: Vec<Value>,
}

impl Value {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.text).into()
    }

    pub fn number(&self) -> i64 {
        self.text().parse().unwrap_or_else(|_| panic!("{self:?} is no number"))
    }
}

/// Such as `[a :1 nil +OK]`.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (marker, text) = (char::from(self.marker), self.text.escape_ascii());
        let items = Vec::from_iter(self.items.iter().map(|item| format!("{item:?}"))).join(" ");
        match marker {
            '_' => write!(f, "nil{text}"),
            '$' => write!(f, "{text}"),
            '*' => write!(f, "[{items}]"),
            '%' | '~' | '>' => write!(f, "{marker}[{items}]"),
            _ => write!(f, "{marker}{text}"),
        }
    }
}

pub struct Wire(BufReader<TcpStream>);

pub fn encode(args: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", args.len()).into_bytes();
    for arg in args.iter().map(AsRef::as_ref) {
        bytes.extend([format!("${}\r\n", arg.len()).as_bytes(), arg, b"\r\n"].concat());
    }
    bytes
}

impl Wire {
    pub fn connect(address: &str) -> Self {
        Self::try_connect(address).unwrap()
    }

    pub fn try_connect(address: &str) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE)))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)
    }

    /// Sends inline commands, one a line, and reads no reply.
    pub fn post(&mut self, lines: &str) {
        self.send(format!("{lines}\n").as_bytes()).unwrap();
    }

    /// The node cannot tell this from a close, and the test can still read what it answers.
    pub fn hang_up(&mut self) {
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
    }

    pub fn has_reply(&mut self) -> bool {
        self.0.get_ref().set_nonblocking(true).unwrap();
        let has_reply = self.0.fill_buf().is_ok();
        self.0.get_ref().set_nonblocking(false).unwrap();
        has_reply
    }

    /// The next replies, as [`Value`] shows them.
    pub fn replies(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| format!("{:?}", self.read())).collect()
    }

    pub fn try_read(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line)?;
        let [marker, ref text @ .., b'\r', b'\n'] = line[..] else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let mut value = Value { marker, text: text.into(), items: Vec::new() };
        match marker {
            b'$' | b'*' if text == b"-1" => {
                (value.marker, value.text) =
                    (b'_', Vec::from_iter((marker == b'*').then_some(b's')))
            }
            b'$' | b'=' => {
                value.text = vec![0; value.number() as usize];
                self.0.read_exact(&mut value.text).and_then(|()| self.0.read_exact(&mut [0; 2]))?;
            }
            b'*' | b'~' | b'>' | b'%' => {
                let count = value.number() * if marker == b'%' { 2 } else { 1 };
                value.items = (0..count).map(|_| self.try_read()).collect::<Result<_, _>>()?;
            }
            _ => {}
        }
        Ok(value)
    }

    pub fn read(&mut self) -> Value {
        self.try_read().unwrap()
    }

    /// Whether the connection ends with no further reply. One that stays silent has not ended.
    pub fn ends(&mut self) -> bool {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        self.try_read().is_err_and(|error| matches!(error.kind(), UnexpectedEof | ConnectionReset))
    }

    pub fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Value {
        self.send(&encode(args)).unwrap();
        self.read()
    }

    /// Sends an inline command.
    pub fn say(&mut self, line: &str) -> Value {
        self.send(format!("{line}\r\n").as_bytes()).unwrap();
        self.read()
    }

    /// Sends lines of `COMMAND => REPLY` as one pipeline. A reply that ends in `...` is only a start.
    #[track_caller]
    pub fn expect(&mut self, dialogue: &str) {
        let lines: Vec<_> =
            dialogue.trim().lines().map(|line| line.trim().split_once(" => ").unwrap()).collect();
        self.send(
            String::from_iter(lines.iter().map(|(command, _)| format!("{command}\r\n"))).as_bytes(),
        )
        .unwrap();
        for (command, expected) in lines {
            let got = format!("{:?}", self.read());
            let fits = expected
                .strip_suffix("...")
                .map_or(got == expected, |start| got.starts_with(start));
            assert!(fits, "{command} gave {got}, not {expected}");
        }
    }
}
