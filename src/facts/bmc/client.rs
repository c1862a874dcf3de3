//! Answers queries with IPMI commands. Long records are read in pieces, since a reply holds only a few dozen bytes.

use std::time::Duration;

use super::sdr::{HEADER_BYTES, MOST_RECORDS};
use super::{Error, Query, Result, Source, fru};

const BUSY: u8 = 0xc0;
const TIMED_OUT: u8 = 0xc3;
const RESERVATION_CANCELLED: u8 = 0xc5;
/// The completion codes with which BMCs say that so many bytes are too many.
const TOO_LONG: [u8; 4] = [0xc7, 0xc8, 0xca, 0xff];
const LONGEST_PIECE: usize = 32;
const SHORTEST_PIECE: usize = 8;
/// How often a command is tried on a busy BMC, or a piece under a new reservation.
const TRIES: usize = 4;
const BUSY_PAUSE: Duration = Duration::from_millis(100);
const LAST_RECORD: u16 = 0xffff;
/// DCMI's group, and the mode that gives plain statistics.
const POWER_REQUEST: [u8; 4] = [0xdc, 1, 0, 0];

/// The only commands that can be sent. All of them read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Command {
    GetDeviceId,
    GetSensorReading,
    GetFruInventoryAreaInfo,
    ReadFruData,
    ReserveSdrRepository,
    GetSdr,
    GetSelInfo,
    GetSelEntry,
    GetPowerReading,
}

impl Command {
    /// The network function and the command's number.
    pub fn code(self) -> (u8, u8) {
        match self {
            Self::GetDeviceId => (0x06, 0x01),
            Self::GetSensorReading => (0x04, 0x2d),
            Self::GetFruInventoryAreaInfo => (0x0a, 0x10),
            Self::ReadFruData => (0x0a, 0x11),
            Self::ReserveSdrRepository => (0x0a, 0x22),
            Self::GetSdr => (0x0a, 0x23),
            Self::GetSelInfo => (0x0a, 0x40),
            Self::GetSelEntry => (0x0a, 0x43),
            Self::GetPowerReading => (0x2c, 0x02),
        }
    }
}

pub(super) trait Transport {
    /// The whole reply, which begins with its completion code.
    fn exchange(&mut self, command: Command, lun: u8, data: &[u8]) -> Result<Vec<u8>>;
}

pub(super) struct Client<T> {
    transport: T,
    /// The most bytes of a record that this BMC has not yet refused to give at once.
    piece_bytes: usize,
    reservation: [u8; 2],
}

impl<T: Transport> Client<T> {
    pub fn new(transport: T) -> Self {
        Self { transport, piece_bytes: LONGEST_PIECE, reservation: [0; 2] }
    }

    fn call(&mut self, command: Command, lun: u8, data: &[u8]) -> Result<Vec<u8>> {
        for _ in 0..TRIES {
            match self.transport.exchange(command, lun, data)?.split_first().ok_or(Error::Garbled)? {
                (0, reply) => return Ok(reply.into()),
                (&BUSY, _) => std::thread::sleep(BUSY_PAUSE),
                (&TIMED_OUT, _) => break,
                (&code, _) => return Err(Error::Refused(code)),
            }
        }
        Err(Error::Silent)
    }

    /// Calls `read` with the number of bytes to ask for, and with fewer if the BMC refuses so many.
    fn read_piece(&mut self, wanted: usize, read: impl Fn(&mut Self, u8) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        loop {
            let count = wanted.min(self.piece_bytes);
            match read(self, count as u8) {
                Err(Error::Refused(code)) if TOO_LONG.contains(&code) && count > SHORTEST_PIECE => {
                    self.piece_bytes = count.div_ceil(2).max(SHORTEST_PIECE);
                }
                other => return other,
            }
        }
    }

    /// Another program's reservation cancels ours. A BMC that takes none refuses to make one.
    fn reserve(&mut self) -> Result<()> {
        match self.call(Command::ReserveSdrRepository, 0, &[]) {
            Ok(reply) => self.reservation = *reply.first_chunk().ok_or(Error::Garbled)?,
            Err(Error::Refused(_)) => {}
            Err(other) => return Err(other),
        }
        Ok(())
    }

    fn sdr_piece(&mut self, id: u16, offset: u8, count: u8) -> Result<Vec<u8>> {
        for _ in 0..TRIES {
            match self.call(Command::GetSdr, 0, &[self.reservation, id.to_le_bytes(), [offset, count]].concat()) {
                Err(Error::Refused(RESERVATION_CANCELLED)) => self.reserve()?,
                other => return other,
            }
        }
        Err(Error::Refused(RESERVATION_CANCELLED))
    }

    /// One sensor data record, and the id of the next.
    fn sdr(&mut self, id: u16) -> Result<(Vec<u8>, u16)> {
        let mut record = Vec::new();
        let mut next = LAST_RECORD;
        let length = |record: &[u8]| HEADER_BYTES + record.get(HEADER_BYTES - 1).map_or(0, |&body| usize::from(body));
        while record.len() < length(&record) {
            let offset = record.len().try_into().map_err(|_| Error::Garbled)?;
            let wanted = length(&record) - record.len();
            let reply = self.read_piece(wanted, |client, count| client.sdr_piece(id, offset, count))?;
            let (next_id, piece) =
                reply.split_first_chunk().filter(|(_, piece)| !piece.is_empty()).ok_or(Error::Garbled)?;
            next = u16::from_le_bytes(*next_id);
            record.extend(piece.iter().take(wanted));
        }
        Ok((record, next))
    }

    fn sdr_repository(&mut self) -> Result<Vec<u8>> {
        self.reserve()?;
        let mut repository = Vec::new();
        let mut ids = vec![0];
        while ids.len() <= MOST_RECORDS {
            let (record, next) = self.sdr(ids[ids.len() - 1])?;
            repository.extend(record);
            if next == LAST_RECORD || ids.contains(&next) {
                return Ok(repository);
            }
            ids.push(next);
        }
        Err(Error::Garbled)
    }

    fn fru(&mut self, id: u8) -> Result<Vec<u8>> {
        let info = self.call(Command::GetFruInventoryAreaInfo, 0, &[id])?;
        // The third byte says that it is addressed by words, which no server's FRU is known to be.
        let &[low, high, access, ..] = info.as_slice() else { return Err(Error::Garbled) };
        let size = if access & 1 == 0 { u16::from_le_bytes([low, high]).into() } else { 0 };
        let mut data = Vec::new();
        while let wanted @ 1.. = fru::needed_bytes(&data).min(size).saturating_sub(data.len()) {
            let [low, high] = (data.len() as u16).to_le_bytes();
            let reply =
                self.read_piece(wanted, |client, count| client.call(Command::ReadFruData, 0, &[id, low, high, count]))?;
            data.extend(reply.get(1..).filter(|piece| !piece.is_empty()).ok_or(Error::Garbled)?);
        }
        Ok(data)
    }
}

impl<T: Transport> Source for Client<T> {
    fn ask(&mut self, query: Query) -> Result<Vec<u8>> {
        match query {
            Query::DeviceId => self.call(Command::GetDeviceId, 0, &[]),
            Query::SdrRepository => self.sdr_repository(),
            Query::Reading(key) => self.call(Command::GetSensorReading, key.lun, &[key.number]),
            Query::Fru(id) => self.fru(id),
            Query::Power => self.call(Command::GetPowerReading, 0, &POWER_REQUEST),
            Query::SelInfo => self.call(Command::GetSelInfo, 0, &[]),
            // A whole record is read with no reservation.
            Query::SelEntry(id) => self.call(Command::GetSelEntry, 0, &[[0, 0], id.to_le_bytes(), [0, 0xff]].concat()),
        }
    }
}
