//! Places on the Earth, and the scores that stand for them in a sorted set.
//!
//! A score is a *geohash*: 26 bits of longitude and of latitude in turn, highest first. So its first bits
//! name a cell of a grid, and a cell's places are one range of scores.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::call::{Answer, error};
use crate::float;

const BITS: u32 = 26;
const MAX_LONGITUDE: f64 = 180.0;
/// That of the Web Mercator projection.
const MAX_LATITUDE: f64 = 85.051_128_78;
/// As Redis has it.
const EARTH_RADIUS_M: f64 = 6_372_797.560_856;

/// In degrees.
#[derive(Clone, Copy)]
pub struct Place {
    pub longitude: f64,
    pub latitude: f64,
}

/// In metres.
#[derive(Clone, Copy)]
pub enum Shape {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
}

/// Which of the finest cells a coordinate is in. It is past them for one that is out of range.
fn cell_of(degrees: f64, max: f64) -> i64 {
    ((degrees + max) / (2.0 * max) * f64::from(1 << BITS)).floor() as i64
}

fn interleave(column: u64, row: u64) -> u64 {
    (0..=BITS).fold(0, |hash, bit| {
        hash | (column >> bit & 1) << (2 * bit + 1) | (row >> bit & 1) << (2 * bit)
    })
}

impl Place {
    pub fn parse(longitude: &[u8], latitude: &[u8]) -> Answer<Self> {
        let (longitude, latitude) =
            (float::double_argument(longitude)?, float::double_argument(latitude)?);
        if longitude.abs() > MAX_LONGITUDE || latitude.abs() > MAX_LATITUDE {
            return Err(error(format_args!(
                "invalid longitude,latitude pair {longitude:.6},{latitude:.6}"
            )));
        }
        Ok(Self { longitude, latitude })
    }

    /// The middle of the score's cell.
    pub fn of_score(score: f64) -> Self {
        let middle = |offset: u32, max: f64| {
            let cell =
                (0..32).fold(0, |cell, bit| cell | (score as u64 >> (2 * bit + offset) & 1) << bit);
            let edge = |cell: u64| -max + cell as f64 / f64::from(1 << BITS) * (2.0 * max);
            ((edge(cell) + edge(cell + 1)) / 2.0).clamp(-max, max)
        };
        Self { longitude: middle(1, MAX_LONGITUDE), latitude: middle(0, MAX_LATITUDE) }
    }

    fn hash(self, max_latitude: f64) -> u64 {
        interleave(
            cell_of(self.longitude, MAX_LONGITUDE) as u64,
            cell_of(self.latitude, max_latitude) as u64,
        )
    }

    pub fn score(self) -> f64 {
        self.hash(MAX_LATITUDE) as f64
    }

    /// As geohash.org spells it. There are no bits for the last of its 11 letters.
    pub fn letters(self) -> String {
        let letter = |at| {
            b"0123456789bcdefghjkmnpqrstuvwxyz"[(self.hash(90.0) >> (47 - 5 * at) & 31u64) as usize]
        };
        (0..10).map(letter).chain([b'0']).map(char::from).collect()
    }

    /// In metres, by the haversine formula.
    pub fn distance_to(self, other: Self) -> f64 {
        let across = ((other.longitude.to_radians() - self.longitude.to_radians()) / 2.0).sin();
        let (own, other) = (self.latitude.to_radians(), other.latitude.to_radians());
        if across == 0.0 {
            return EARTH_RADIUS_M * (other - own).abs();
        }
        let along = ((other - own) / 2.0).sin();
        2.0 * EARTH_RADIUS_M
            * (along * along + own.cos() * other.cos() * across * across).sqrt().min(1.0).asin()
    }
}

impl Shape {
    /// The distance of a place that is within it.
    pub fn reach(self, centre: Place, place: Place) -> Option<f64> {
        let distance = centre.distance_to(place);
        let corner = Place { longitude: centre.longitude, ..place };
        let is_within = match self {
            Self::Circle { radius } => distance <= radius,
            Self::Box { width, height } => {
                centre.distance_to(corner) <= height / 2.0
                    && place.distance_to(corner) <= width / 2.0
            }
        };
        is_within.then_some(distance)
    }

    /// The scores of a few cells that cover it.
    pub fn scores(self, centre: Place) -> Vec<Range<f64>> {
        let [across, along] = match self {
            Self::Circle { radius } => [radius; 2],
            Self::Box { width, height } => [width / 2.0, height / 2.0],
        }
        .map(|metres| (metres / EARTH_RADIUS_M).min(std::f64::consts::PI));
        // Meridians are closest at the edge that is nearer a pole.
        let farthest = (centre.latitude.abs() + along.to_degrees()).min(MAX_LATITUDE);
        let across = 2.0 * ((across / 2.0).sin() / farthest.to_radians().cos()).min(1.0).asin();
        let [west, east] =
            [-across, across].map(|by| cell_of(centre.longitude + by.to_degrees(), MAX_LONGITUDE));
        let [south, north] = [-along, along]
            .map(|by| cell_of(centre.latitude + by.to_degrees(), MAX_LATITUDE).clamp(0, 1 << BITS));
        // One more on each side allows for rounding.
        let [west, east, south, north] = [west - 1, east + 1, (south - 1).max(0), north + 1];
        let shift = ((east - west).max(north - south).ilog2()).min(BITS);
        let mut cells = BTreeSet::new();
        for column in west >> shift..=east >> shift {
            // A place on the 180th meridian is past the last column, and its neighbours are in the first.
            let wrapped = column.rem_euclid(1 << (BITS - shift));
            for column in [wrapped].into_iter().chain((wrapped == 0).then_some(1 << (BITS - shift)))
            {
                cells.extend(
                    (south >> shift..=north >> shift)
                        .map(|row| interleave(column as u64, row as u64)),
                );
            }
        }
        cells
            .into_iter()
            .map(|cell| (cell << (2 * shift)) as f64..((cell + 1) << (2 * shift)) as f64)
            .collect()
    }
}

#[test]
fn the_cells_of_a_shape_have_every_place_within_it() {
    let mut within = 0;
    for seed in crate::seeds(20_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (degrees, size) = (360.0 / f64::from(1 << rng.u8(..20)), rng.f64());
        let mut near =
            |middle: f64, span: f64, max: f64| (middle + (rng.f64() - 0.5) * span).clamp(-max, max);
        let centre = Place {
            longitude: near(0.0, 400.0, MAX_LONGITUDE),
            latitude: near(0.0, 180.0, MAX_LATITUDE),
        };
        let longitude = (near(centre.longitude, degrees, 720.0) + 540.0) % 360.0 - 180.0;
        let place = Place { longitude, latitude: near(centre.latitude, degrees, MAX_LATITUDE) };
        let metres = size * degrees * 100_000.0;
        for shape in
            [Shape::Circle { radius: metres }, Shape::Box { width: metres, height: metres / 2.0 }]
        {
            let is_covered =
                shape.scores(centre).iter().any(|scores| scores.contains(&place.score()));
            if shape.reach(centre, Place::of_score(place.score())).is_some() {
                assert!(is_covered, "seed {seed}");
                within += 1;
            }
        }
    }
    assert!(within > 1_000, "only {within} places were within their shapes");
}
