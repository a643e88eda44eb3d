//! Conversion between checked types and generated accessors. The macros declare a checked type once, and the
//! compiler holds its fields to those of the table of the same name.

use std::sync::Arc;

use flatbuffers::{FlatBufferBuilder, Follow, ForwardsUOffset, Push, Vector, WIPOffset};

use crate::{FrameError, TaskState, generated};

/// Turns a value into `W`, the type that its field has in a generated `…Args`.
pub(crate) trait Pack<'b, W> {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> W;
}

/// Makes a value from `R`, the type that its generated accessor returns.
pub(crate) trait Unpack<R>: Sized {
    fn unpack(raw: R) -> Result<Self, FrameError>;
}

/// A checked type that is a table on the wire.
pub(crate) trait Table: Sized {
    type Raw<'a>: Follow<'a, Inner = Self::Raw<'a>> + 'a;
    fn build<'b>(&self, builder: &mut FlatBufferBuilder<'b>) -> WIPOffset<Self::Raw<'b>>;
    fn read(raw: Self::Raw<'_>) -> Result<Self, FrameError>;
}

/// A FlatBuffer that has only this table. That is a table's form in serde, where it gains fields as it does on the wire.
pub(crate) fn alone<'b>(table: &impl Table) -> FlatBufferBuilder<'b> {
    let mut builder = FlatBufferBuilder::new();
    let root = table.build(&mut builder);
    builder.finish_minimal(root);
    builder
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl Pack<'_, $scalar> for $scalar {
            fn pack(&self, _: &mut FlatBufferBuilder<'_>) -> Self {
                *self
            }
        }
        impl Unpack<$scalar> for $scalar {
            fn unpack(raw: Self) -> Result<Self, FrameError> {
                Ok(raw)
            }
        }
    )*};
}
scalars!(bool, i32, u32, u64, Option<u8>, Option<u32>, Option<u64>);

macro_rules! scalar_vectors {
    ($($scalar:ty => $collect:expr),*) => {$(
        impl<'b> Pack<'b, Option<WIPOffset<Vector<'b, <$scalar as Push>::Output>>>> for Vec<$scalar> {
            fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<Vector<'b, $scalar>>> {
                (!self.is_empty()).then(|| builder.create_vector(self))
            }
        }
        impl Unpack<Option<Vector<'_, $scalar>>> for Vec<$scalar> {
            fn unpack(raw: Option<Vector<'_, $scalar>>) -> Result<Self, FrameError> {
                Ok(raw.map($collect).unwrap_or_default())
            }
        }
    )*};
}
scalar_vectors!(u8 => |raw| raw.bytes().to_vec(), u32 => |raw| raw.iter().collect(), u64 => |raw| raw.iter().collect());

impl<'b> Pack<'b, Option<WIPOffset<&'b str>>> for String {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<&'b str>> {
        (!self.is_empty()).then(|| builder.create_string(self))
    }
}

impl Unpack<Option<&str>> for String {
    fn unpack(raw: Option<&str>) -> Result<Self, FrameError> {
        Ok(raw.unwrap_or_default().to_owned())
    }
}

type Strings<'a> = Vector<'a, ForwardsUOffset<&'a str>>;

impl<'b> Pack<'b, Option<WIPOffset<Strings<'b>>>> for Vec<String> {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<Strings<'b>>> {
        let items: Vec<_> = self.iter().map(|item| builder.create_string(item)).collect();
        (!items.is_empty()).then(|| builder.create_vector(&items))
    }
}

impl Unpack<Option<Strings<'_>>> for Vec<String> {
    fn unpack(raw: Option<Strings<'_>>) -> Result<Self, FrameError> {
        Ok(raw.into_iter().flatten().map(str::to_owned).collect())
    }
}

type Tables<'a, T> = Vector<'a, ForwardsUOffset<<T as Table>::Raw<'a>>>;

impl<'b, T: Table> Pack<'b, Option<WIPOffset<Tables<'b, T>>>> for Vec<T> {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<Tables<'b, T>>> {
        let items: Vec<_> = self.iter().map(|item| item.build(builder)).collect();
        (!items.is_empty()).then(|| builder.create_vector(&items))
    }
}

impl<'a, T: Table> Unpack<Option<Tables<'a, T>>> for Vec<T> {
    fn unpack(raw: Option<Tables<'a, T>>) -> Result<Self, FrameError> {
        let raw = raw.unwrap_or_default();
        let mut items = Vec::with_capacity(raw.len());
        for item in raw {
            items.push(T::read(item)?);
        }
        Ok(items)
    }
}

impl<'b, T: Table> Pack<'b, Option<WIPOffset<T::Raw<'b>>>> for Option<T> {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<T::Raw<'b>>> {
        self.as_ref().map(|table| table.build(builder))
    }
}

impl<'a, T: Table> Unpack<Option<T::Raw<'a>>> for Option<T> {
    fn unpack(raw: Option<T::Raw<'a>>) -> Result<Self, FrameError> {
        raw.map(T::read).transpose()
    }
}

impl<'b, W, T: Pack<'b, W>> Pack<'b, W> for Arc<T> {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> W {
        T::pack(self, builder)
    }
}

impl<R, T: Unpack<R>> Unpack<R> for Arc<T> {
    fn unpack(raw: R) -> Result<Self, FrameError> {
        T::unpack(raw).map(Arc::new)
    }
}

/// A field or an accessor of a generated type.
macro_rules! on_wire {
    ($table:ident.$field:ident $(($($none:tt)*))?) => { $table.$field $(($($none)*))? };
    ($table:ident.$field:ident as $wire:ident $(($($none:tt)*))?) => { $table.$wire $(($($none)*))? };
}

/// Declares a checked struct, and its conversion from and to the table of the same name. `field as name` is for a field
/// that the published schema has under another name.
macro_rules! table {
    ($(#[$meta:meta])* $name:ident, $args:ident { $($(#[$doc:meta])* $field:ident $(as $wire:ident)?: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }

        const _: () = {
            use flatbuffers::{FlatBufferBuilder, WIPOffset};
            use $crate::pack::{Pack, Table, Unpack};
            use $crate::{FrameError, generated as raw};

            impl Table for $name {
                type Raw<'a> = raw::$name<'a>;
                fn build<'b>(&self, builder: &mut FlatBufferBuilder<'b>) -> WIPOffset<raw::$name<'b>> {
                    #[allow(unused_mut)]
                    let mut args = raw::$args::default();
                    $($crate::pack::on_wire!(args.$field $(as $wire)?) = self.$field.pack(builder);)*
                    raw::$name::create(builder, &args)
                }
                fn read(_raw: raw::$name<'_>) -> Result<Self, FrameError> {
                    Ok(Self { $($field: Unpack::unpack($crate::pack::on_wire!(_raw.$field $(as $wire)? ()))?,)* })
                }
            }
            impl<'b> Pack<'b, Option<WIPOffset<raw::$name<'b>>>> for $name {
                fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<raw::$name<'b>>> {
                    Some(self.build(builder))
                }
            }
            impl Unpack<Option<raw::$name<'_>>> for $name {
                fn unpack(raw: Option<raw::$name<'_>>) -> Result<Self, FrameError> {
                    Self::read(raw.ok_or(FrameError::Missing(stringify!($name)))?)
                }
            }
            impl serde::Serialize for $name {
                fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                    out.serialize_bytes($crate::pack::alone(self).finished_data())
                }
            }
            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                    let bytes = serde_bytes::ByteBuf::deserialize(input)?;
                    let root = flatbuffers::root::<raw::$name<'_>>(&bytes).map_err(FrameError::from);
                    root.and_then(Self::read).map_err(serde::de::Error::custom)
                }
            }
        };
    };
}

/// Declares a checked enum, and its conversion from and to the enum of the same name. The first value is the
/// default, as on the wire.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $value:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name { #[default] $($(#[$doc])* $value,)* }

        impl $name {
            /// Every value, in the order of their numbers on the wire and in the store.
            pub const ALL: &[Self] = &[$(Self::$value),*];
        }

        impl $crate::pack::Pack<'_, $crate::generated::$name> for $name {
            fn pack(&self, _: &mut flatbuffers::FlatBufferBuilder<'_>) -> $crate::generated::$name {
                match self { $(Self::$value => $crate::generated::$name::$value,)* }
            }
        }
        impl $crate::pack::Unpack<$crate::generated::$name> for $name {
            fn unpack(raw: $crate::generated::$name) -> Result<Self, $crate::FrameError> {
                match raw {
                    $($crate::generated::$name::$value => Ok(Self::$value),)*
                    other => Err($crate::FrameError::Unknown(stringify!($name), other.0)),
                }
            }
        }
    };
}

impl<'b> Pack<'b, Option<WIPOffset<Vector<'b, generated::TaskState>>>> for Vec<TaskState> {
    fn pack(
        &self,
        builder: &mut FlatBufferBuilder<'b>,
    ) -> Option<WIPOffset<Vector<'b, generated::TaskState>>> {
        let items: Vec<generated::TaskState> = self.iter().map(|item| item.pack(builder)).collect();
        Some(builder.create_vector(&items))
    }
}

impl Unpack<Option<Vector<'_, generated::TaskState>>> for Vec<TaskState> {
    fn unpack(raw: Option<Vector<'_, generated::TaskState>>) -> Result<Self, FrameError> {
        raw.into_iter().flatten().map(TaskState::unpack).collect()
    }
}

/// Declares a number with a meaning of its own, which is a `ulong` on the wire.
macro_rules! number {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u64);

        impl $crate::pack::Pack<'_, u64> for $name {
            fn pack(&self, _: &mut flatbuffers::FlatBufferBuilder<'_>) -> u64 {
                self.0
            }
        }
        impl $crate::pack::Unpack<u64> for $name {
            fn unpack(raw: u64) -> Result<Self, $crate::FrameError> {
                Ok(Self(raw))
            }
        }
    };
}

pub(crate) use {choice, number, on_wire, table};
